"""Times transformers on one shape for prefill.py, which reads a line of milliseconds per case.

Usage: peer.py SHAPE MODE:TOKENS:RUNS:PAUSE_MS... Each case warms up and says "ready", and is timed
once a line comes on stdin. So several shapes can compile at once, and still be timed alone.
"""

import sys
import time
from typing import Any

import torch
from shapes import VOCAB, random_model


@torch.inference_mode()
def times(model: Any, tokens: int, runs: int, pause_ms: int = 0) -> list[float]:
    """From ids on the host to the top logprobs on the host."""
    ids = torch.randint(VOCAB, [1, tokens])
    results = []
    for _ in range(runs):
        time.sleep(pause_ms / 1e3)
        start = time.perf_counter()
        logits = model(ids.cuda(), logits_to_keep=1, use_cache=False).logits
        logits.float().log_softmax(-1).topk(20).values.cpu()
        results.append((time.perf_counter() - start) * 1e3)
    return results


def main() -> None:
    weights = random_model(sys.argv[1])
    compiled = torch.compile(weights, dynamic=False)
    for mode, tokens, runs, pause_ms in (case.split(":") for case in sys.argv[2:]):
        weights.to(torch.float32 if mode == "fp32" else torch.bfloat16)
        model = compiled if mode == "compiled" else weights
        times(model, int(tokens), 2)
        torch.cuda.empty_cache()
        print("ready", flush=True)
        sys.stdin.readline()
        print(times(model, int(tokens), 1 + int(runs), int(pause_ms))[1:], flush=True)


if __name__ == "__main__":
    main()
