"""Times transformers for prefill.py, in a process of its own for each shape.

It compiles for the given length and says "ready". Each line "MODE TOKENS RUNS" on stdin is then
answered with the times in milliseconds.
"""

import sys
import time
from typing import Any

import torch
from shapes import VOCAB, random_model


@torch.inference_mode()
def times(model: Any, tokens: int, runs: int) -> list[float]:
    """From ids on the host to the top logprobs on the host, after one run to warm up."""
    ids = torch.randint(VOCAB, [1, tokens])
    results = []
    for _ in range(runs + 1):
        start = time.perf_counter()
        logits = model(ids.cuda(), logits_to_keep=1, use_cache=False).logits
        logits.float().log_softmax(-1).topk(20).values.cpu()
        results.append((time.perf_counter() - start) * 1e3)
    return results[1:]


def main() -> None:
    model = random_model(sys.argv[1])
    compiled = torch.compile(model, dynamic=False)
    times(compiled, int(sys.argv[2]), 1)
    print("ready", flush=True)
    for line in sys.stdin:
        mode, tokens, runs = line.split()
        model.to(torch.float32 if mode == "fp32" else torch.bfloat16)
        torch.cuda.empty_cache()
        print(times(compiled if mode == "compiled" else model, int(tokens), int(runs)), flush=True)


if __name__ == "__main__":
    main()
