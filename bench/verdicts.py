"""Runs `check` and the live shadow against real servers, healthy and with each of eight faults.

    PLUMBLINE_TEST_DATA=... python bench/verdicts.py RESULTS [CASE ...]
    cargo bench -p plumbline-verdict --bench detector -- RESULTS

Each case leaves RESULTS/CASE.json, and is skipped if that exists. The second command feeds the
scores in those files to the detector. The exit code is 1 if a case misses what it must show.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from urllib.error import HTTPError

import servers
from servers import MODEL, Json, Server
from verdict_prompts import requests

# For each fault, the stage that `check` must name first and a word of its likely cause.
FAULTS = {
    "nan": ("first_token", "corrupt"),
    "rope": ("first_token", "RoPE base"),
    "rope-mild": ("first_token", "RoPE base"),
    "int4": ("first_token", "4-bit"),
    "window": ("first_token", "sliding window"),
    "penalty": ("answer", "repetition penalty of about 1.2"),
    "template": ("prompt", "whitespace"),
    "eos": ("stop", "eos_token_id"),
}
HEALTHY_SAMPLES = {"healthy-vllm": 100, "healthy-llamacpp": 400}
# For each kind of traffic: its settings, the requests sent, and the most that may go unconvicted.
TRAFFIC: dict[str, tuple[Json, int, int]] = {
    "greedy": ({"temperature": 0}, 15, 5),
    "sampled": ({"temperature": 0.7}, 25, 20),
}
# Where docs/verdicts.md reports a missed target: the measured figure, so that it gets no worse.
KNOWN_MISSES = {("window", "greedy"): 6}
LIVE_FAULTS = ("int4", "rope", "window", "penalty")
ANSWER_TOKENS = 48
# The fault starts at 64 tokens of context, which a short prompt and 48 more barely pass.
WINDOW_ANSWER_TOKENS = 96


def check(binary: Path, server: Server, page: Path) -> Json:
    command = [str(binary), "check", "--model", MODEL, "--backend", server.url]
    started = time.monotonic()
    done = subprocess.run([*command, "--json", "--html", str(page)], stdout=subprocess.PIPE)
    report = json.loads(done.stdout)
    kept = {key: report[key] for key in ("verdict", "engine", "noise", "findings", "notes")}
    return {**kept, "seconds": round(time.monotonic() - started), "load": os.getloadavg()[0]}


def live(binary: Path, server: Server, reference: Server, sent: list[Json]) -> Json:
    """Every request is sampled. Nothing is repaired, rescued or ejected, so that all are scored."""
    config = (
        servers.backend("tested", server)
        + servers.table("model", source=MODEL)
        + servers.table("guard", on_loop="observe")
        + servers.table("canonicalize", mode="off")
        + servers.table("admission", enabled=False)
        + servers.table("shadow", url=reference.url, sample=1, probe_share=1, eject=False)
    )
    unanswered: list[int] = []
    with servers.serve(binary, config) as proxy, ThreadPoolExecutor(8) as pool:

        def settled() -> int:
            return len(re.findall(r'sample scored|check="all"', proxy.log())) + len(unanswered)

        def send(number: int, request: Json) -> None:
            # The shadow drops what it can't keep up with.
            proxy.wait_for(lambda: settled() >= number - 32)
            try:
                servers.post(f"{proxy.url}/v1/chat/completions", request)
            except HTTPError as error:
                # The proxy's own are 502 and above.
                if error.code != 500:
                    raise
                print(f"request {number} has no answer to score: {error.read()!r}", flush=True)
                unanswered.append(number)

        proxy.wait_for(lambda: proxy.status()["reference"] == "up")
        list(pool.map(send, range(len(sent)), sent))
        proxy.wait_for(lambda: settled() == len(sent))
        log = proxy.log()

    scores: list[float] = []
    convictions: list[int] = []
    for line in log.splitlines():
        if found := re.search(r"sample scored.* score=(\S+)", line):
            scores.append(float(found[1]))
        elif "backend convicted" in line and "request_id" in line:
            convictions.append(len(scores))
    noise = [float(found) for found in re.findall(r"sample scored.* noise=([\d.e-]+)", log)]
    skipped = re.findall(r'skipped a check.* check="(\w+)" reason="(\w+)"', log)
    return {
        "scores": scores,
        "unanswered": unanswered,
        "convicted_at": convictions,
        "largest_first_token_error": max(noise, default=None),
        "skipped": {"/".join(kind): skipped.count(kind) for kind in set(skipped)},
    }


def measure(case: str, args: argparse.Namespace, reference: Server) -> Json:
    data, binary = Path(os.environ["PLUMBLINE_TEST_DATA"]), args.binary
    with ExitStack() as stack:
        if case == "healthy-llamacpp":
            running = servers.real_server(data, "llamacpp")
        elif case == "healthy-vllm":
            running = servers.real_server(data, "vllm")
        else:
            checkpoint = stack.enter_context(servers.spoilt(data, case))
            running = servers.real_server(data, "vllm", checkpoint, f"--dtype={args.dtype}")
        server = stack.enter_context(running)
        result = {"check": check(binary, server, args.results / f"{case}.html")}
        sent = {}
        if case in HEALTHY_SAMPLES:
            sent["mixed"] = requests(HEALTHY_SAMPLES[case], args.seed + case, ANSWER_TOKENS)
        elif case == "nan":
            sent["greedy"] = requests(1, args.seed, ANSWER_TOKENS, {"temperature": 0})
        elif case in LIVE_FAULTS:
            tokens = WINDOW_ANSWER_TOKENS if case == "window" else ANSWER_TOKENS
            for name, (settings, count, _) in TRAFFIC.items():
                sent[name] = requests(count, args.seed + name, tokens, settings)
        result["live"] = {name: live(binary, server, reference, sent[name]) for name in sent}
        return result


def holds(case: str, result: Json) -> bool:
    findings, traffic = result["check"]["findings"], result["live"]
    if case in HEALTHY_SAMPLES:
        return bool(result["check"]["verdict"] == "pass" and not traffic["mixed"]["convicted_at"])
    kind, cause = FAULTS[case]
    named = bool(findings) and findings[0]["kind"] == kind and cause in findings[0]["cause"]
    targets = {name: 1 if case == "nan" else TRAFFIC[name][2] for name in traffic}
    limits = {name: KNOWN_MISSES.get((case, name), targets[name]) for name in traffic}
    return named and all(min(traffic[n]["convicted_at"], default=999) <= limits[n] for n in limits)


def main() -> None:
    cases = [*FAULTS, *HEALTHY_SAMPLES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    parser.add_argument("--binary", type=Path, default=Path("target/debug/plumbline"))
    parser.add_argument("--seed", default="published", help="picks the live requests")
    parser.add_argument("--dtype", default="float32", help="of the faulty vLLM servers")
    args = parser.parse_args()
    args.results.mkdir(parents=True, exist_ok=True)
    os.environ["PLUMBLINE_LOG"] = "plumbline=info,plumbline_audit=debug"
    missed = []
    with servers.reference(args.binary) as reference:
        for case in args.cases or cases:
            file = args.results / f"{case}.json"
            if not file.exists():
                file.write_text(json.dumps(measure(case, args, reference)))
            result = json.loads(file.read_text())
            checked = result["check"]
            stages = [finding["kind"] for finding in checked["findings"]]
            convicted = {name: run["convicted_at"] for name, run in result["live"].items()}
            print(f"{case}: {checked['verdict']} {stages} in {checked['seconds']} s; ", end="")
            print(f"convicted at samples {convicted}", flush=True)
            missed += [] if holds(case, result) else [case]
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
