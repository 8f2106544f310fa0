"""The CUDA device's prefill beside transformers', as Markdown tables. See docs/performance.md."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import pynvml
from shapes import SHAPES

PROMPT = 1178
GIB = 1024
ALL = 1024 * GIB
# Shape, tokens, our precision, transformers' mode, runs. fp32 is last, since it converts the model.
RESIDENT = [
    ("Qwen3-0.6B", PROMPT, "fast", "compiled", 100),
    ("Qwen3-8B", PROMPT, "fast", "compiled", 30),
    ("Qwen3-8B", 8192, "fast", "bf16", 7),
    ("Qwen3-8B", PROMPT, "exact", "fp32", 7),
]
# Label, prompts, tokens, GPU budget and pinned allowance in MiB.
STREAMED = [
    ("resident", 16, PROMPT, ALL, GIB),
    ("streamed, all pinned", 16, PROMPT, 3 * GIB, ALL),
    ("streamed, 1 GiB pinned", 16, PROMPT, 3 * GIB, GIB),
    ("streamed, 1 GiB pinned", 1, 32768, 3 * GIB, GIB),
]


class Run(NamedTuple):
    ms: float
    gpu_mib: int
    host_mib: int


def ours(binary: Path, precision: str, shape: str, *numbers: int) -> Run:
    """Runs prefill.rs, and watches its memory as the driver counts it."""
    command = [str(part) for part in (binary, precision, *SHAPES[shape], *numbers)]
    gpu, peak = pynvml.nvmlDeviceGetHandleByIndex(0), 0
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        assert child.stdout
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu):
                if process.pid == child.pid:
                    peak = max(peak, process.usedGpuMemory)
            time.sleep(0.1)
        if ended[1]:
            sys.exit(f"{' '.join(command)} failed")
        return Run(median(json.load(child.stdout)), peak >> 20, ended[2].ru_maxrss >> 10)


class Peer:
    def __init__(self, shape: str) -> None:
        command = [sys.executable, str(Path(__file__).with_name("peer.py")), shape, str(PROMPT)]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, bufsize=1)

    def answer(self) -> str:
        assert self.process.stdout
        return self.process.stdout.readline() or sys.exit("transformers failed")

    def ms(self, mode: str, tokens: int, runs: int) -> float:
        print(mode, tokens, runs, file=self.process.stdin)
        return median(json.loads(self.answer()))


def resident(binary: Path) -> None:
    peers = {shape: Peer(shape) for shape in {case[0] for case in RESIDENT}}
    for peer in peers.values():
        peer.answer()
    print("| shape | tokens | precision | ms | transformers | ms | ratio |\n" + "|---" * 7 + "|")
    for shape, tokens, precision, mode, runs in RESIDENT:
        own = ours(binary, precision, shape, 1, tokens, ALL, GIB, runs).ms
        theirs = peers[shape].ms(mode, tokens, runs)
        cells = f"{own:.2f} | {mode} | {theirs:.2f} | {theirs / own:.2f}"
        print(f"| {shape} | {tokens} | {precision} | {cells} |", flush=True)
    for peer in peers.values():
        peer.process.communicate()


def streamed(binary: Path) -> None:
    print("| Qwen3-32B | batch | ms | tokens/s | GPU MiB | host MiB |\n" + "|---" * 6 + "|")
    for label, prompts, tokens, budget, pinned in STREAMED:
        run = ours(
            binary, "fast", "Qwen3-32B", prompts, tokens, budget, pinned, 3 if prompts > 1 else 1
        )
        speed = prompts * tokens / run.ms * 1e3
        cells = f"{run.ms:.0f} | {speed:.0f} | {run.gpu_mib} | {run.host_mib}"
        print(f"| {label} | {prompts} × {tokens} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default="target/release/examples/gpu_prefill")
    parser.add_argument("--only", choices=["resident", "streamed"])
    args = parser.parse_args()
    pynvml.nvmlInit()
    print(pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0)))
    for table in (resident, streamed):
        if args.only in (None, table.__name__):
            print()
            table(args.binary.resolve())


if __name__ == "__main__":
    main()
