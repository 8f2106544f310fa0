"""Times transformers on one shape for prefill.py, which reads a line of JSON for each case.

Usage: peer.py SHAPE MODES:TOKENS:RUNS:PAUSE_MS... All cases warm up, and are timed once a line
comes on stdin. So several shapes can compile at once, and still be timed alone.
"""

import copy
import json
import sys
import time
from statistics import median
from typing import Any

import torch
from shapes import random_model


@torch.inference_mode()
def times(model: Any, tokens: int, runs: int, pause_ms: int = 0) -> list[float]:
    """From ids on the host to the top logprobs on the host."""
    ids = torch.randint(100_000, [1, tokens])
    results = []
    for _ in range(runs):
        time.sleep(pause_ms / 1e3)
        start = time.perf_counter()
        logits = model(ids.cuda(), logits_to_keep=1, use_cache=False).logits
        logits.float().log_softmax(-1).topk(20).values.cpu()
        results.append((time.perf_counter() - start) * 1e3)
    return results


def in_mode(model: Any, mode: str) -> Any:
    """`layers` compiles each kind of layer once, which takes far less time than `compiled`."""
    if mode == "compiled":
        return torch.compile(model, dynamic=False)
    if mode == "fp32":
        return copy.deepcopy(model).float()
    if mode == "layers":
        model = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
        for layer in model.model.layers:
            layer.compile(dynamic=False)
    return model


def main() -> None:
    torch._dynamo.config.recompile_limit = 64
    model, cases = random_model(sys.argv[1]), []
    for modes, *numbers in (case.split(":") for case in sys.argv[2:]):
        tokens, runs, pause_ms = map(int, numbers)
        working = {}
        for mode in modes.split(","):
            try:
                times(variant := in_mode(model, mode), tokens, 2)
                working[mode] = variant
            except Exception as error:
                print(f"{sys.argv[1]}, {mode}, {tokens} tokens: {error!r:.200}", file=sys.stderr)
            torch.cuda.empty_cache()
        cases.append((working, tokens, 1 + runs, pause_ms))
    print("ready", flush=True)
    sys.stdin.readline()
    for working, *case in cases:
        print(json.dumps({mode: median(times(it, *case)[1:]) for mode, it in working.items()}))


if __name__ == "__main__":
    main()
