"""How much a busy `plumbline reference` slows another process on its card.

The neighbour multiplies matrices without a pause, in steps about as long as a decoding step, while
clients keep the reference's queue from ever running empty.
"""

import argparse
import json
import random
import subprocess
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from statistics import mean, median

import torch
from shapes import VOCAB, random_model

CLIENTS = 4


def steps(seconds: float) -> list[float]:
    """The neighbour's step times in milliseconds."""
    matrix = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
    times, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        for _ in range(50):
            torch.mm(matrix, matrix)
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3)
    return times


@contextmanager
def busy_reference(binary: Path, model: str, share: float, tokens: int) -> Iterator[list[float]]:
    """Yields a list that gains the time of each scored prompt."""
    command = [str(binary), "reference", "--model", model, "--listen", "127.0.0.1:0"]
    command += ["--device", "cuda", "--gpu-share", str(share)]
    scored: list[float] = []
    done = threading.Event()

    def client(url: str) -> None:
        while not done.is_set():
            body = json.dumps({"token_ids": random.choices(range(VOCAB), k=tokens), "top": 20})
            request = urllib.request.Request(
                url, body.encode(), {"content-type": "application/json"}
            )
            try:
                urllib.request.urlopen(request, timeout=600).read()
            except OSError:
                assert done.is_set()
            scored.append(time.perf_counter())

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        url = server.stdout.readline().split()[-1] + "/plumbline/v1/score"
        clients = [threading.Thread(target=client, args=[url]) for _ in range(CLIENTS)]
        try:
            for thread in clients:
                thread.start()
            # The first batch finds the kernels cold.
            steps(2)
            yield scored
        finally:
            done.set()
            server.kill()
            for thread in clients:
                thread.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default="target/debug/plumbline")
    parser.add_argument("--seconds", type=float, default=12)
    args = parser.parse_args()

    def report(label: str, times: list[float], prompts: int) -> None:
        """A slow spell is a run of steps that each take a fifth longer than usual."""
        runs = groupby(times, lambda ms: ms > 1.2 * usual)
        spell = max((sum(run) for is_slow, run in runs if is_slow), default=0)
        p99, rate = sorted(times)[len(times) * 99 // 100], prompts / args.seconds
        print(f"| {label} | {mean(times):.2f} | {p99:.1f} | {spell:.0f} | {rate:.2f} |", flush=True)

    print(torch.cuda.get_device_name())
    print("| gpu_share | tokens | mean step, ms | p99 | longest slow spell | prompts a second |")
    with tempfile.TemporaryDirectory() as folder:
        model = random_model("Qwen3-0.6B")
        model.config.max_position_embeddings = 40_960
        model.save_pretrained(folder)
        steps(2)
        usual = median(alone := steps(args.seconds / 3))
        report("no reference | ", alone, 0)
        for share, tokens in [(0.05, 1178), (0.05, 32_768), (1, 32_768)]:
            with busy_reference(args.binary.resolve(), folder, share, tokens) as scored:
                before = len(scored)
                report(f"{share} | {tokens}", steps(args.seconds), len(scored) - before)


if __name__ == "__main__":
    main()
