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
from pathlib import Path

import torch
from shapes import VOCAB, random_model

CLIENTS = 4


def steps(seconds: float) -> list[float]:
    """The neighbour's step times in milliseconds, sorted."""
    matrix = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
    times, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        for _ in range(50):
            torch.mm(matrix, matrix)
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3)
    return sorted(times)


@contextmanager
def busy_reference(binary: Path, model: str, share: float) -> Iterator[list[float]]:
    """Yields a list that gains the time of each scored prompt."""
    command = [str(binary), "reference", "--model", model, "--listen", "127.0.0.1:0"]
    command += ["--device", "cuda", "--gpu-share", str(share)]
    body = json.dumps({"token_ids": random.choices(range(VOCAB), k=1178), "top": 20}).encode()
    scored: list[float] = []
    done = threading.Event()

    def client(url: str) -> None:
        request = urllib.request.Request(url, body, {"content-type": "application/json"})
        while not done.is_set():
            urllib.request.urlopen(request, timeout=60).read()
            scored.append(time.perf_counter())

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        url = server.stdout.readline().split()[-1] + "/plumbline/v1/score"
        clients = [threading.Thread(target=client, args=[url]) for _ in range(CLIENTS)]
        try:
            for thread in clients:
                thread.start()
            yield scored
        finally:
            done.set()
            for thread in clients:
                thread.join()
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default="target/debug/plumbline")
    parser.add_argument("--seconds", type=float, default=12)
    args = parser.parse_args()

    def report(label: str, times: list[float], prompts: int) -> None:
        mean = sum(times) / len(times)
        cells = f"{mean:.2f} | {times[-1]:.1f} | {prompts / args.seconds:.1f}"
        print(f"| {label} | {cells} |", flush=True)

    print(torch.cuda.get_device_name())
    print("| gpu_share | mean step, ms | longest | prompts scored a second |\n" + "|---" * 4 + "|")
    with tempfile.TemporaryDirectory() as folder:
        random_model("Qwen3-0.6B").save_pretrained(folder)
        steps(2)
        report("no reference", steps(args.seconds), 0)
        for share in (0.05, 1):
            with busy_reference(args.binary.resolve(), folder, share) as scored:
                while not scored:
                    steps(0.5)
                before = len(scored)
                report(str(share), steps(args.seconds), len(scored) - before)


if __name__ == "__main__":
    main()
