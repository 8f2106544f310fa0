"""Runs `check` and the live shadow against real servers, healthy and with faults.

    PLUMBLINE_TEST_DATA=... python bench/verdicts.py RESULTS [CASE ...]
    cargo bench -p plumbline-verdict --bench detector -- RESULTS

Each case leaves RESULTS/CASE.json, and is skipped if that exists. The second command feeds the
scores in those files to the detector. The exit code is 1 if a case misses what it must show.
"""

import argparse
import json
import mmap
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import repeat
from pathlib import Path
from urllib.error import HTTPError

import servers
from servers import MODEL, Json, Server
from verdict_prompts import agent_requests, requests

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
    "granite-rope": ("first_token", "RoPE base"),
    "granite-router": ("first_token", "weights"),
}
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
HEALTHY_SAMPLES = {"healthy-vllm": 100, "healthy-llamacpp": 200, "healthy-granite": 100}
# So many more are scored with `precision = "bf16"`, which leaves the least room.
DECLARED_SAMPLES = 40
# For each kind of traffic: its settings, and how many requests are sent.
TRAFFIC: dict[str, tuple[Json, int]] = {
    "greedy": ({"temperature": 0}, 15),
    "sampled": ({"temperature": 0.7}, 30),
}
LIVE_FAULTS = ("int4", "rope", "window", "penalty")
# The rounding that an undeclared backend is allowed hides these in many a sample. So they are sent
# again with `precision = "bf16"`, and it is then that they must be convicted.
LOGIT_FAULTS = ("int4", "rope", "window")
ANSWER_TOKENS = 48
# The fault starts at 64 tokens of context, which a short prompt and 48 more barely pass.
WINDOW_ANSWER_TOKENS = 96


def model_of(case: str) -> str:
    return GRANITE if "granite" in case else MODEL


def check(binary: Path, server: Server, *flags: str) -> Json:
    command = [str(binary), "check", "--backend", server.url, "--json", *flags]
    started = time.monotonic()
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    del report["requests"], report["protections"]
    return {**report, "seconds": round(time.monotonic() - started), "load": os.getloadavg()[0]}


def seconds_to_eject(binary: Path, faulty: Server, healthy: Server) -> int:
    """With flags alone."""
    flags = [f"--model={MODEL}", f"--backend=faulty={faulty.url}", f"--backend={healthy.url}"]
    with servers.serve(binary, "", *flags, probed=False) as proxy:
        started = time.monotonic()
        proxy.wait_for(lambda: proxy.states()["faulty"] == "ejected")
        return round(time.monotonic() - started)


def spoil_routers(checkpoint: Path) -> None:
    """In one layer of four, each expert gets its neighbour's tokens."""
    for path in checkpoint.glob("*.safetensors"):
        with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
            size = int.from_bytes(data[:8], "little")
            for name, tensor in json.loads(data[8 : 8 + size]).items():
                if (found := re.search(r"\.(\d+)\..*router", name)) and int(found[1]) % 4 == 2:
                    start, end = (8 + size + offset for offset in tensor["data_offsets"])
                    second = start + (end - start) // tensor["shape"][0]
                    data[start:end] = data[second:end] + data[start:second]


def live(binary: Path, server: Server, reference: Server, sent: list[Json], **entry: str) -> Json:
    """Every request is sampled. Nothing is repaired, rescued or ejected, so that all are scored."""
    config = (
        servers.backend("tested", server, **entry)
        + servers.table("model", source=sent[0]["model"])
        + servers.table("guard", on_loop="observe")
        + servers.table("canonicalize", mode="off")
        + servers.table("admission", enabled=False)
        + servers.table("shadow", url=reference.url, sample=1, probe_share=1, eject=False)
    )
    unanswered: list[int] = []
    with servers.serve(binary, config) as proxy, ThreadPoolExecutor(6) as pool:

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

    samples: list[list[float]] = []
    convictions: list[int] = []
    for line in log.splitlines():
        if found := re.search(r"sample scored.* score=(\S+) mild=(\S+)", line):
            samples.append([float(found[1]), max(float(found[2]), -100)])
        elif "backend convicted" in line and "request_id" in line:
            convictions.append(len(samples))
    noise = [float(found) for found in re.findall(r"sample scored.* noise=([\d.e-]+)", log)]
    skipped = re.findall(r'skipped a check.* check="(\w+)" reason="(\w+)"', log)
    return {
        "samples": samples,
        "tokens": sum(map(int, re.findall(r"sample scored.* tokens=(\d+)", log))),
        "mismatches": re.findall(r".* mismatch.*", log),
        "unanswered": unanswered,
        "convicted_at": convictions,
        "largest_first_token_error": max(noise, default=None),
        "skipped": {"/".join(kind): skipped.count(kind) for kind in set(skipped)},
    }


def start(case: str, args: argparse.Namespace, stack: ExitStack) -> Server:
    data, flags = Path(os.environ["PLUMBLINE_TEST_DATA"]), []
    model = model_of(case)
    checkpoint: str | Path = model
    if case in FAULTS:
        # Any fault gives a copy, and this one changes no logit.
        fault = "penalty" if case == "granite-router" else case.removeprefix("granite-")
        checkpoint = stack.enter_context(servers.spoilt(data, fault, model=model))
        flags.append(f"--dtype={args.dtype}")
        if case == "granite-router":
            (checkpoint / "generation_config.json").unlink()
            spoil_routers(checkpoint)
    if model == GRANITE:
        flags += ["--enable-auto-tool-choice", "--tool-call-parser=granite"]
    if case == "healthy-llamacpp":
        return stack.enter_context(servers.real_server(data, "llamacpp"))
    return stack.enter_context(servers.real_server(data, "vllm", checkpoint, *flags, name=model))


def measure(case: str, args: argparse.Namespace) -> Json:
    binary, model = args.binary, model_of(case)
    with ExitStack() as stack:
        server = start(case, args, stack)
        reference = stack.enter_context(servers.reference(binary, model, name=model))
        page, baseline = args.results / f"{case}.html", args.results / "baseline"
        flags = [f"--model={model}", f"--reference={reference.url}", f"--html={page}"]
        result = {"check": check(binary, server, *flags), "live": {}}
        if case == "healthy-vllm":
            check(binary, server, f"--record={baseline}")
        if model == MODEL and baseline.exists():
            result["baseline"] = check(binary, server, f"--baseline={baseline}")

        def send(traffic: str, sent: list[Json], **entry: str) -> None:
            result["live"][traffic] = live(binary, server, reference, sent, **entry)

        def mixed(count: int, seed: str) -> list[Json]:
            if model == GRANITE:
                return agent_requests(count, args.seed + seed, model)
            return requests(count, args.seed + seed, ANSWER_TOKENS)

        if case in HEALTHY_SAMPLES:
            send("mixed", mixed(HEALTHY_SAMPLES[case], case))
            send("declared", mixed(DECLARED_SAMPLES, "declared"), precision="bf16")
        elif case == "nan":
            send("greedy", requests(1, args.seed, ANSWER_TOKENS, {"temperature": 0}))
        elif case == "rope-mild":
            result["ejection"] = {"seconds": seconds_to_eject(binary, server, reference)}
            sampled = requests(30, args.seed, ANSWER_TOKENS, {"temperature": 0.7})
            result["live"]["sampled"] = live(binary, server, reference, sampled, precision="bf16")
        elif case in LIVE_FAULTS:
            tokens = WINDOW_ANSWER_TOKENS if case == "window" else ANSWER_TOKENS
            for name, (settings, count) in TRAFFIC.items():
                sent = requests(count, args.seed + name, tokens, settings)
                send(name, sent)
                if case in LOGIT_FAULTS and name == "sampled":
                    send("declared", sent, precision="bf16")
        return result


def holds(case: str, result: Json) -> bool:
    findings, traffic = result["check"]["findings"], result["live"].values()
    verdicts = {result[kind]["verdict"] for kind in ("check", "baseline") if kind in result}
    if case in HEALTHY_SAMPLES:
        scores = [score for run in traffic for score, _ in run["samples"]]
        is_quiet = sum(score >= 0.5 for score in scores) <= len(scores) / 100
        return verdicts == {"pass"} and is_quiet and not any(run["convicted_at"] for run in traffic)
    kind, cause = FAULTS[case]
    named = bool(findings) and findings[0]["kind"] == kind and cause in findings[0]["cause"]
    decisive = [result["live"]["declared"]] if case in LOGIT_FAULTS else traffic
    return named and "pass" not in verdicts and all(run["convicted_at"] for run in decisive)


def run(cases: list[str], args: argparse.Namespace) -> list[str]:
    """Returns the cases that missed."""
    missed = []
    for case in cases:
        file = args.results / f"{case}.json"
        if not file.exists():
            file.write_text(json.dumps(measure(case, args)))
        result = json.loads(file.read_text())
        checked = result["check"]
        stages = [finding["kind"] for finding in checked["findings"]]
        convicted = {name: run["convicted_at"] for name, run in result["live"].items()}
        print(f"{case}: {checked['verdict']} {stages} in {checked['seconds']} s; ", end="")
        print(f"convicted at samples {convicted}", flush=True)
        missed += [] if holds(case, result) else [case]
    return missed


def main() -> None:
    cases = [*HEALTHY_SAMPLES, *FAULTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    parser.add_argument("--binary", type=Path, default=Path("target/debug/plumbline"))
    parser.add_argument("--seed", default="published", help="picks the live requests")
    parser.add_argument("--dtype", default="float32", help="of the faulty vLLM servers")
    args = parser.parse_args()
    args.results.mkdir(parents=True, exist_ok=True)
    os.environ["PLUMBLINE_LOG"] = "plumbline=info,plumbline_audit=debug"
    # On a CPU without bf16, one step of Granite can take minutes.
    os.environ["VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"] = "3000"
    # A server keeps one core busy, so the models run side by side. Each one's cases run in turn:
    # the first records the baseline, and two Granites would need twice the memory.
    groups = [[c for c in args.cases or cases if model_of(c) == m] for m in (MODEL, GRANITE)]
    # Processes and not threads, so that Ctrl-C reaches each and it stops its servers.
    with ProcessPoolExecutor(len(groups)) as pool:
        missed = [case for group in pool.map(run, groups, repeat(args)) for case in group]
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
