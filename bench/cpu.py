"""The reference's CPU speed beside transformers in fp32, on SmolLM2 with the same threads.

    python bench/cpu.py target/release/plumbline [--threads 2] [--busy 0]

The two take turns, and each keeps its best round. Plumbline's times include HTTP.
"""

import argparse
import json
import random
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PREFILL_TOKENS = 512
DECODE_TOKENS = 32


def start(stack: ExitStack, command: list[str]) -> subprocess.Popen[str]:
    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    stack.callback(process.terminate)
    return process


def post(url: str, body: dict[str, object]) -> None:
    with urllib.request.urlopen(url, json.dumps(body).encode()) as response:
        response.read()


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def measure(work: Callable[[], object], cpu_clock: Callable[[], float]) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), cpu_clock()
    work()
    return time.perf_counter() - wall, cpu_clock() - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plumbline")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--busy", type=int, default=0, help="processes that compete for the cores")
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    peer = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ids = random.Random(0).choices(range(peer.config.vocab_size), k=PREFILL_TOKENS)
    prompt = torch.tensor([ids])
    chat = {"prompt_token_ids": ids[:1], "max_tokens": DECODE_TOKENS, "ignore_eos": True}
    length = {"min_new_tokens": DECODE_TOKENS, "max_new_tokens": DECODE_TOKENS}

    with ExitStack() as stack, torch.inference_mode():
        flags = f"--model {MODEL} --device cpu --threads {args.threads} --listen 127.0.0.1:0"
        server = start(stack, [args.plumbline, "reference", *flags.split()])
        assert server.stdout
        url = server.stdout.readline().split()[-1]
        for _ in range(args.busy):
            start(stack, [sys.executable, "-c", "while True: pass"])

        cases = {
            f"prefill of {PREFILL_TOKENS} tokens": (
                lambda: post(f"{url}/plumbline/v1/score", {"token_ids": ids, "top": 10}),
                lambda: peer(prompt, logits_to_keep=1, use_cache=False),
            ),
            f"decoding {DECODE_TOKENS} tokens": (
                lambda: post(f"{url}/v1/chat/completions", chat | {"temperature": 0}),
                lambda: peer.generate(prompt[:, :1], do_sample=False, **length),
            ),
        }
        print(f"transformers {transformers.__version__}, torch {torch.__version__}")
        print("| case | clock | Plumbline | transformers | speed-up |\n|---|---|---|---|---|")
        for name, (ours, theirs) in cases.items():
            rounds = [
                measure(ours, lambda: cpu_seconds(server.pid)) + measure(theirs, time.process_time)
                for _ in range(args.rounds)
            ]
            best = [min(column) for column in zip(*rounds, strict=True)]
            for clock, a, b in [("wall", best[0], best[2]), ("CPU", best[1], best[3])]:
                print(f"| {name} | {clock} | {a:.2f} s | {b:.2f} s | {b / a:.2f}× |")


if __name__ == "__main__":
    main()
