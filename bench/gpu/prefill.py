"""The CUDA device's prefill beside transformers', as Markdown tables."""

import argparse
import json
import os
import subprocess
import sys
import time
from functools import cache
from pathlib import Path
from statistics import median
from typing import NamedTuple

import pynvml
from shapes import SHAPES

PROMPT = 1178
GIB = 1024
ALL = 1024 * GIB


class Case(NamedTuple):
    runs: int
    tokens: int = PROMPT
    prompts: int = 1
    # Without a pause, the card soon slows its clocks to stay within its power limit.
    pause_ms: int = 0
    precision: str = "fast"
    # Of peer.py. The fastest counts.
    modes: str = "bf16,layers"


class Run(NamedTuple):
    ms: float
    flops: int
    bytes: int
    gpu_mib: int
    host_mib: int


BOTH = [Case(15), Case(3, 8192)]
# The shapes of a table are on the card at the same time.
BESIDE = {
    "dense": {
        "Qwen3-0.6B": [Case(100, modes="compiled")],
        "Qwen3-8B": [
            Case(30, modes="compiled"),
            Case(9, pause_ms=450, modes="compiled"),
            Case(5, 8192),
            Case(5, precision="exact", modes="fp32"),
        ],
    },
    "moe": {"Qwen3-30B-A3B": [Case(20)], "Qwen3.5-9B": [Case(15)]},
    "gpt-oss": {"gpt-oss-20b": BOTH, "Nemotron-3-Nano": BOTH},
    "gemma": {"Gemma-4-31B": BOTH},
    "deepseek": {"DeepSeek-V3": BOTH},
    "glm": {"GLM-5": BOTH},
}
LONG = [Case(2, 32_768), Case(1, 131_072)]
TURNS = [Case(2, 16_384, prompts=8)]
# A shape, its cases, the GPU budget and the prefix that prompts share.
BUDGETS = {
    "long": [
        ("Qwen3-8B", [case._replace(precision=precision) for case in LONG], budget, 0)
        for precision in ("fast", "exact")
        for budget in (ALL, 3 * GIB)
    ],
    "streamed": [("Qwen3-32B", [Case(3, prompts=16)], budget, 0) for budget in (ALL, 3 * GIB)],
    "prefix": [("Qwen3-8B", TURNS, 3 * GIB, shared) for shared in (0, 15_360)],
}


@cache
def ceilings() -> tuple[float, float]:
    """This card's operations a millisecond in a large bf16 product, and its bytes in a copy."""
    import torch
    from torch.utils.benchmark import Timer

    def ms(statement: str) -> float:
        square = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
        names = {"square": square, "tall": square.repeat(8, 1)}
        return 1e3 * min(Timer(statement, globals=names).timeit(10).mean for _ in range(3))

    both = 2 * 8192**3 / ms("square @ square"), 2 * 16 * 8192**2 / ms("tall.clone()")
    torch.cuda.empty_cache()
    return both


def ours(binary: Path, shape: str, cases: list[Case], **settings: int) -> list[Run]:
    """Runs prefill.rs on cases of one precision, and watches its memory as the driver counts it."""
    model_type, numbers = SHAPES[shape]
    defaults = {"gpu_mib": ALL, "pinned_mib": GIB, "exact": int(cases[0].precision == "exact")}
    command = [str(binary), model_type]
    command += [f"{name}={number}" for name, number in (numbers | defaults | settings).items()]
    command += [f"{case.prompts}:{case.tokens}:{case.runs}:{case.pause_ms}" for case in cases]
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
        lines, host = list(map(json.loads, child.stdout)), ended[2].ru_maxrss >> 10
    costs = [(round(median(it["ms"]), 2), it["flops"], it["bytes"]) for it in lines]
    return [Run(*cost, peak >> 20, host) for cost in costs]


def transformers(shapes: dict[str, list[Case]]) -> dict[str, list[dict[str, float]]]:
    peers, pipe = {}, subprocess.PIPE
    for shape, cases in shapes.items():
        command = [sys.executable, str(Path(__file__).with_name("peer.py")), shape]
        command += [f"{c.modes}:{c.tokens}:{c.runs}:{c.pause_ms}" for c in cases]
        peers[shape] = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, bufsize=1)
    if not all(peer.stdout and peer.stdout.readline() for peer in peers.values()):
        sys.exit("transformers failed")
    lines = {shape: peer.communicate("\n")[0].splitlines() for shape, peer in peers.items()}
    return {shape: list(map(json.loads, own)) for shape, own in lines.items()}


def row(*cells: object) -> None:
    print("", *cells, "", sep=" | ", flush=True)


def beside_transformers(binary: Path, shapes: dict[str, list[Case]], alone: bool) -> None:
    (flops, speed), theirs = ceilings(), {} if alone else transformers(shapes)
    row("shape", "tokens", "pause", "precision", "ms", "× floor", "transformers", "ms", "ratio")
    for shape, cases in shapes.items():
        runs: dict[Case, Run] = {}
        for precision in {case.precision for case in cases}:
            some = [case for case in cases if case.precision == precision]
            runs.update(zip(some, ours(binary, shape, some), strict=True))
        for index, case in enumerate(cases):
            run, peer = runs[case], theirs[shape][index] if theirs else {}
            floor = max(run.flops / flops, run.bytes / speed)
            cells = [case.tokens, case.pause_ms, case.precision, run.ms, f"{run.ms / floor:.2f}"]
            best = sorted((ms, mode) for mode, ms in peer.items())[:1]
            row(shape, *cells, *(f"{mode} | {ms:.1f} | {ms / run.ms:.2f}" for ms, mode in best))


def within_budgets(binary: Path, table: str) -> None:
    row("shape", "precision", "batch", "shared", "budget", "ms", "GPU MiB", "host MiB")
    for shape, cases, budget, shared in BUDGETS[table]:
        runs = ours(binary, shape, cases, gpu_mib=budget, shared_tokens=shared)
        for case, run in zip(cases, runs, strict=True):
            batch, limit = f"{case.prompts} × {case.tokens}", "none" if budget == ALL else budget
            row(shape, case.precision, batch, shared, limit, run.ms, run.gpu_mib, run.host_mib)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default="target/release/examples/gpu_prefill")
    parser.add_argument("--only", nargs="+", choices=[*BESIDE, *BUDGETS])
    parser.add_argument("--alone", action="store_true", help="leave transformers out")
    args = parser.parse_args()
    pynvml.nvmlInit()
    name, (flops, speed) = (
        pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0)),
        ceilings(),
    )
    print(f"{name}: {flops / 1e9:.0f} TFLOP/s, {speed / 1e9:.2f} TB/s")
    for table in args.only or [*BESIDE, *BUDGETS]:
        print()
        if table in BESIDE:
            beside_transformers(args.binary.resolve(), BESIDE[table], args.alone)
        else:
            within_budgets(args.binary.resolve(), table)


if __name__ == "__main__":
    main()
