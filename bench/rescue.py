"""How many of the loops that real vLLM makes with a wrong RoPE base end as loop-free answers.

    PLUMBLINE_TEST_DATA=... python bench/rescue.py target/debug/plumbline [--answers FILE]

Each prompt goes to the faulty server, greedily. Those whose answer ends in a loop are asked again
through Plumbline, with a healthy llama-server as fallback and then with none. Exits with 1 if
fewer than 90% come out loop-free.
"""

import argparse
import json
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from answers import Answer, ask, ends_in_loop, has_loop, repeats
from servers import FLOAT32, MODEL, Server, backend, real_server, serve, spoilt, table

PROMPTS = Path(__file__).with_name("rescue-prompts.txt")
MAX_TOKENS = 300
AT_ONCE = 30
TARGET = 0.9


def ask_all(server: Server, prompts: list[str], stream: bool) -> dict[str, Answer]:
    def one(prompt: str) -> Answer:
        return ask(server, prompt, stream=stream, max_tokens=MAX_TOKENS)

    with ThreadPoolExecutor(AT_ONCE) as pool:
        return dict(zip(prompts, pool.map(one, prompts), strict=True))


def copies(answer: Answer) -> float:
    """Of the block that accounts for the most repeated tokens. 1 means that nothing repeats."""
    found = max(repeats(answer.text), key=lambda it: it.tokens - it.period, default=None)
    return found.copies if found else 1


def report(answers: list[Answer]) -> bool:
    # Greedy decoding varies with the batch. A loop that did not recur is no credit to Plumbline.
    loops = [it for it in answers if it.rescued or it.ended or has_loop(it.text)]
    if not loops:
        print("  nothing looped, so nothing was measured")
        return False
    clean = [it for it in loops if not ends_in_loop(it.text)]
    ended = sum(it.ended for it in loops)
    stopped = sum(it.finish_reason == "stop" for it in loops)
    seen = [copies(it) for it in loops]
    print(f"  looped again: {len(loops)} of {len(answers)}")
    print(f"  no loop at the end: {len(clean)} ({len(clean) / len(loops):.0%})")
    print(f"  no loop anywhere: {sum(not has_loop(it.text) for it in loops)}")
    print(f"  finished by the model: {stopped}, by max_tokens: {len(loops) - stopped - ended}")
    print(f"  ended by the guard: {ended}")
    print(f"  copies delivered: median {statistics.median(seen):.1f}, most {max(seen):.1f}")
    return len(clean) >= TARGET * len(loops)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--whole", action="store_true", help="don't stream")
    # Each stream gets about 2 tokens a second here, so this holds as much as 2 s does on a GPU.
    parser.add_argument("--max-hold", default="50s", help="guard.max_hold")
    # Loops that all come at once would use up the default burst.
    parser.add_argument("--retry-burst", type=int, default=60, help="guard.retry_burst")
    parser.add_argument("--answers", type=Path, default=os.devnull, help="save them as JSON lines")
    args = parser.parse_args(arguments)
    if not os.environ.get("PLUMBLINE_TEST_DATA"):
        parser.error("set PLUMBLINE_TEST_DATA")
    data = Path(os.environ["PLUMBLINE_TEST_DATA"])
    slots = ["--parallel", str(AT_ONCE), "--ctx-size", str(512 * AT_ONCE)]

    with (
        args.answers.open("w") as saved,
        spoilt(data, "rope") as checkpoint,
        real_server(data, "vllm", checkpoint, FLOAT32) as faulty,
        real_server(data, "llamacpp", MODEL, *slots) as healthy,
    ):

        def run(name: str, server: Server, prompts: list[str]) -> dict[str, Answer]:
            started = time.monotonic()
            answers = ask_all(server, prompts, stream=not args.whole)
            print(f"{name}: {len(prompts)} prompts in {time.monotonic() - started:.0f} s")
            for prompt, answer in answers.items():
                row = {"run": name, "id": prompt, "prompt": prompt, "text": answer.text}
                fate = {"rescued": answer.rescued, "ended": answer.ended}
                print(json.dumps({**row, **fate}), file=saved, flush=True)
            return answers

        direct = run("direct", faulty, PROMPTS.read_text().splitlines())
        looping = {prompt: it for prompt, it in direct.items() if ends_in_loop(it.text)}
        report(list(looping.values()))

        # The faulty server has to keep getting requests, so nothing may convict it.
        alone = table("guard", max_hold=args.max_hold, retry_burst=args.retry_burst)
        alone += table("model", source=MODEL)
        alone += table("shadow", sample=0, eject=False) + table("admission", enabled=False)
        alone += backend("faulty", faulty)
        paired = alone + backend("healthy", healthy, role="fallback")
        met = []
        for name, config in [("with a fallback", paired), ("alone", alone)]:
            with serve(args.binary, config) as proxy:
                met.append(report(list(run(name, proxy, list(looping)).values())))
                for metric, labels, value in proxy.metrics().samples:
                    if metric in ("plumbline_failovers_total", "plumbline_failed_rescues_total"):
                        print(f"  {metric} {' '.join(labels.values())}: {value:.0f}")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
