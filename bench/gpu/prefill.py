"""The CUDA device's prefill beside transformers', as Markdown tables. See docs/gpu.md."""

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


class Case(NamedTuple):
    precision: str
    peer_mode: str
    runs: int
    tokens: int = PROMPT
    # Without a pause, the card soon slows its clocks to stay within its power limit.
    pause_ms: int = 0


# fp32 comes last, since it converts transformers' model for good.
Cases = dict[str, list[Case]]
DENSE: Cases = {
    "Qwen3-0.6B": [Case("fast", "compiled", 100)],
    "Qwen3-8B": [
        Case("fast", "compiled", 30),
        Case("fast", "compiled", 9, pause_ms=450),
        Case("fast", "bf16", 7, tokens=8192),
        Case("exact", "fp32", 7),
    ],
}
MOE: Cases = {"Qwen3-30B-A3B": [Case("fast", "bf16", 20)]}
HYBRID: Cases = {"Qwen3.5-9B": [Case("fast", "bf16", 20)]}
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


def ours(binary: Path, shape: str, **settings: int) -> Run:
    """Runs prefill.rs, and watches its memory as the driver counts it."""
    defaults = {"prompts": 1, "gpu_mib": ALL, "pinned_mib": GIB}
    pairs = (SHAPES[shape][1] | defaults | settings).items()
    command = [str(binary), *(f"{name}={number}" for name, number in pairs)]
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


def answer(peer: subprocess.Popen[str]) -> str:
    assert peer.stdout
    return peer.stdout.readline() or sys.exit("transformers failed")


def beside_transformers(binary: Path, shapes: Cases) -> None:
    peers, pipe = {}, subprocess.PIPE
    for shape, cases in shapes.items():
        command = [sys.executable, str(Path(__file__).with_name("peer.py")), shape]
        command += [f"{c.peer_mode}:{c.tokens}:{c.runs}:{c.pause_ms}" for c in cases]
        peers[shape] = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, bufsize=1)
    for peer in peers.values():
        answer(peer)

    print("| shape | tokens | pause, ms | precision | ms | transformers | ms | ratio |")
    print("|---" * 8 + "|")
    for shape, peer in peers.items():
        for precision, mode, runs, tokens, pause_ms in shapes[shape]:
            exact = int(precision == "exact")
            own = ours(binary, shape, exact=exact, tokens=tokens, runs=runs, pause_ms=pause_ms).ms
            print(file=peer.stdin)
            theirs = median(json.loads(answer(peer)))
            cells = f"{own:.2f} | {mode} | {theirs:.2f} | {theirs / own:.2f}"
            print(f"| {shape} | {tokens} | {pause_ms} | {precision} | {cells} |", flush=True)
            # Until it is ready for its next case, or gone.
            assert peer.stdout
            peer.stdout.readline()


def streamed(binary: Path) -> None:
    print("| Qwen3-32B | batch | ms | tokens/s | GPU MiB | host MiB |\n" + "|---" * 6 + "|")
    for label, prompts, tokens, budget, pinned in STREAMED:
        batch = {"prompts": prompts, "tokens": tokens, "runs": 3 if prompts > 1 else 1}
        run = ours(binary, "Qwen3-32B", gpu_mib=budget, pinned_mib=pinned, **batch)
        speed = prompts * tokens / run.ms * 1e3
        cells = f"{run.ms:.0f} | {speed:.0f} | {run.gpu_mib} | {run.host_mib}"
        print(f"| {label} | {prompts} × {tokens} | {cells} |", flush=True)


def main() -> None:
    beside = {"dense": DENSE, "moe": MOE, "hybrid": HYBRID}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default="target/release/examples/gpu_prefill")
    parser.add_argument("--only", choices=[*beside, "streamed"])
    args = parser.parse_args()
    pynvml.nvmlInit()
    print(pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0)))
    for table in [args.only] if args.only else [*beside, "streamed"]:
        print()
        if table in beside:
            beside_transformers(args.binary.resolve(), beside[table])
        else:
            streamed(args.binary.resolve())


if __name__ == "__main__":
    main()
