"""What a client gets of the loops that a real llama-server makes with a wrong RoPE base.

    PLUMBLINE_TEST_DATA=... python bench/rescue.py target/debug/plumbline [--answers FILE]

Each prompt goes to the faulty server, greedily. Those that it loops on are asked again through
Plumbline, with a healthy fallback and with none, at 5 and at 50 tokens a second. Exits with 1 if
fewer than 95% come out with no loop anywhere.
"""

import argparse
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from answers import Answer, ask, ends_in_loop, has_loop
from pace import Pacer, paced
from servers import MODEL, Server, backend, real_server, serve, spoilt, table

PROMPTS = Path(__file__).with_name("rescue-test-prompts.txt")
MAX_TOKENS = 300
AT_ONCE = 16
RATES = (5, 50)
TARGET = 0.95
# The faulty server has to keep getting requests, so nothing may convict it.
NO_VERDICTS = table("shadow", eject=False) + table("admission", enabled=False)


def ask_all(server: Server, prompts: list[str], at_once: int = AT_ONCE) -> dict[str, Answer]:
    def one(prompt: str) -> Answer:
        return ask(server, prompt, stream=True, max_tokens=MAX_TOKENS)

    with ThreadPoolExecutor(at_once) as pool:
        return dict(zip(prompts, pool.map(one, prompts), strict=True))


def report(name: str, answers: dict[str, Answer], saved: TextIO) -> bool:
    all_ = list(answers.values())
    clean = sum(not has_loop(it.text) for it in all_)
    figures = {
        "no loop anywhere": clean,
        "finished by the model": sum(it.finish_reason == "stop" for it in all_),
        "ended by the guard": sum(it.ended for it in all_),
        "marked rescued": sum(bool(it.rescued) for it in all_),
        "of those with a loop": sum(bool(it.rescued) and has_loop(it.text) for it in all_),
    }
    print(f"{name}, {len(all_)} answers:", ", ".join(f"{k} {n}" for k, n in figures.items()))
    for prompt, answer in answers.items():
        row = {"run": name, "prompt": prompt, "text": answer.text, "finish": answer.finish_reason}
        fate = {"rescued": answer.rescued, "ended": answer.ended, "loop": has_loop(answer.text)}
        print(json.dumps(row | fate), file=saved, flush=True)
    return clean >= TARGET * len(all_) > 0


def measure(binary: Path, servers: list[tuple[Server, Pacer]], saved: TextIO, path: Path) -> bool:
    faulty, healthy = (replace(server, url=pacer.url) for server, pacer in servers)
    direct = ask_all(faulty, path.read_text().splitlines())
    prompts = [prompt for prompt, it in direct.items() if ends_in_loop(it.text)]
    report("faulty server", {prompt: direct[prompt] for prompt in prompts}, saved)
    report("healthy server", ask_all(healthy, prompts), saved)

    alone = NO_VERDICTS + backend("faulty", faulty)
    paired = alone + backend("healthy", healthy, role="fallback")
    met = []
    for name, config in [("with a fallback", paired), ("alone", alone)]:
        # The first round records what the rescues ask, so that the others keep their pace.
        for is_timed, rate in [(False, max(RATES)), *((True, rate) for rate in RATES)]:
            for _, pacer in servers:
                faulty.wait_for(pacer.is_idle)
                pacer.rate = rate
            with serve(binary, config) as proxy:
                answers = ask_all(proxy, prompts, len(prompts) if is_timed else AT_ONCE // 2)
            if is_timed:
                met.append(report(f"{name}, {rate} tokens a second", answers, saved))
    return all(met)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--prompts", type=Path, default=PROMPTS, help="one on each line")
    parser.add_argument("--answers", type=Path, default=os.devnull, help="save them as JSON lines")
    args = parser.parse_args(arguments)
    if not os.environ.get("PLUMBLINE_TEST_DATA"):
        parser.error("set PLUMBLINE_TEST_DATA")
    data = Path(os.environ["PLUMBLINE_TEST_DATA"])
    slots = ["--parallel", str(AT_ONCE), "--ctx-size", str(512 * AT_ONCE)]

    with (
        args.answers.open("w") as saved,
        spoilt(data, "rope") as checkpoint,
        real_server(data, "llamacpp", checkpoint, *slots) as faulty,
        real_server(data, "llamacpp", MODEL, *slots) as healthy,
        paced(faulty) as faulty_pacer,
        paced(healthy) as healthy_pacer,
    ):
        servers = [(faulty, faulty_pacer), (healthy, healthy_pacer)]
        return 0 if measure(args.binary, servers, saved, args.prompts) else 1


if __name__ == "__main__":
    sys.exit(main())
