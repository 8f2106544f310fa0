"""What the proxy costs, beside nginx, vllm-router and SMG in one run. Needs Linux and nginx.

    cargo build --release --workspace --bins --example load
    python bench/proxy.py target/release [peers] [agent] [burst] [counts] [client] [checks] ...

The proxies run on one core, and the backend and the clients on another. CPU time is the
kernel's count for a proxy's processes, and memory is the sum of their resident peaks. The part
`counts` needs Valgrind.
"""

import argparse
import json
import re
import resource
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

import cachegrind
import peers
from servers import MODEL, Json, Proxy, Server, resident_peak_mib, running, table


@dataclass(frozen=True)
class Load:
    clients: int
    each: int
    words: int
    gap_us: int | None
    prompt_bytes: int = 850  # With its other fields, a request has 1 KB.
    http: int = 1
    tools: int = 0

    @property
    def units(self) -> int:
        """Its chunks, or its requests if they aren't streamed."""
        return self.clients * self.each * (1 if self.gap_us is None else self.words)


Runs = dict[tuple[str, Load], list[Json]]

FILES_KEPT = 400
STREAMS = Load(clients=200, each=1, words=240, gap_us=25_000)
REQUESTS = Load(clients=32, each=800, words=32, gap_us=None)
# Many short answers, so that the first token has a 99th percentile.
SHORT_STREAMS = Load(clients=200, each=5, words=40, gap_us=25_000)
# With its tools, an agent's request has 300 KB. Some 60 chunks of a call follow its reasoning.
AGENT_STREAMS = Load(clients=100, each=2, words=120, gap_us=25_000, prompt_bytes=276_000, tools=30)
AGENT_REQUESTS = replace(AGENT_STREAMS, clients=8, each=150, gap_us=None)


@dataclass
class Bench:
    folder: Path
    backend: Server
    rounds: int
    other_build: Path | None

    @contextmanager
    def start(self, starter: peers.Starter) -> Iterator[Server]:
        with ExitStack() as stack:
            with peers.on_core(peers.PROXY_CORE):
                proxy = stack.enter_context(starter(self.backend))
            self.run(proxy, Load(clients=8, each=20, words=8, gap_us=0))
            yield proxy

    def plumbline(self, settings: str = "") -> peers.Starter:
        return peers.plumbline(self.folder / "plumbline", settings)

    def with_peers(self) -> dict[str, peers.Starter]:
        starters = {"nginx": peers.nginx, "Plumbline": self.plumbline()}
        starters |= {"vllm-router": peers.vllm_router, "SMG": peers.smg}
        if self.other_build:
            starters[str(self.other_build)] = peers.plumbline(self.other_build)
        return starters

    def take_turns(
        self, starters: dict[str, peers.Starter], loads: Sequence[Load]
    ) -> tuple[Runs, dict[str, float]]:
        """Also gives each one's peak memory. A direct connection gets the last load."""
        with ExitStack() as stack:
            servers = {name: stack.enter_context(self.start(it)) for name, it in starters.items()}
            runs: Runs = defaultdict(list)
            # They take turns, so that the machine's moods fall on all alike.
            for _ in range(self.rounds):
                runs["direct", loads[-1]].append(self.run(self.backend, loads[-1]))
                for load in loads:
                    for name, server in servers.items():
                        runs[name, load].append(self.run(server, load))
            return runs, {name: peak_mib(server) for name, server in servers.items()}

    def run(self, server: Server, load: Load, children: bool = True) -> Json:
        """What the clients saw, with the server's CPU microseconds for each unit of the load."""
        pids = family(server.process.pid) if children else [server.process.pid]
        gap = "whole" if load.gap_us is None else load.gap_us
        port = server.url.rpartition(":")[2]
        args = [port, load.http, load.clients, load.each, load.words, gap, load.prompt_bytes]
        args.append(load.tools)
        before = cpu_seconds(pids)
        with peers.on_core(peers.LOAD_CORE):
            output = subprocess.check_output([self.folder / "examples/load", *map(str, args)])
        seen: Json = json.loads(output)
        return seen | {"cpu_us": (cpu_seconds(pids) - before) * 1e6 / load.units}


def family(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for file in lists for child in file.read_text().split()]
    return [pid, *(member for child in children for member in family(child))]


def cpu_seconds(pids: list[int]) -> float:
    # The id that clock_getcpuclockid gives. It counts nanoseconds, where /proc counts ticks.
    return sum(time.clock_gettime((~pid << 3) | 2) for pid in pids)


def peak_mib(server: Server) -> float:
    return sum(map(resident_peak_mib, family(server.process.pid)))


def added_delay(runs: list[Json], direct: list[Json]) -> list[str]:
    """The median and 99th percentile over a direct connection's, in ms: first token, then gaps."""

    def at(runs: list[Json], key: str, place: int) -> float:
        return float(median(run[key][place] for run in runs))

    places = [(key, place) for key in ("first_us", "between_us") for place in (0, 1)]
    return [f"{(at(runs, *place) - at(direct, *place)) / 1000:+.2f}" for place in places]


DELAYS = ["first token p50", "p99", "between chunks p50", "p99"]


def show(header: list[str], rows: list[list[str]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(row)} |")
    print(flush=True)


def beside_peers(bench: Bench) -> None:
    compare(bench, bench.with_peers())


def for_an_agent(bench: Bench) -> None:
    runs, peaks = bench.take_turns(bench.with_peers(), (AGENT_REQUESTS, AGENT_STREAMS))
    rows = [
        [name, cost(runs, name, "nginx", AGENT_STREAMS, AGENT_STREAMS.words)]
        + [cost(runs, name, "nginx", AGENT_REQUESTS), f"{peak:.0f}"]
        + added_delay(runs[name, AGENT_STREAMS], runs["direct", AGENT_STREAMS])
        for name, peak in peaks.items()
    ]
    show(["", "CPU µs per streamed answer", "per whole one", "peak MiB", *DELAYS], rows)


def cost(runs: Runs, name: str, peer: str, load: Load, units: int = 1) -> str:
    ours, theirs = (median(run["cpu_us"] for run in runs[it, load]) for it in (name, peer))
    return f"{ours * units:,.{1 if ours * units < 1000 else 0}f} ({ours / theirs:.2f}×)"


def beside_a_burst(bench: Bench) -> None:
    """The longest gap in one stream, while 200 agents' requests arrive at once."""
    side = Load(clients=1, each=1, words=1_000, gap_us=5_000)
    burst = replace(AGENT_REQUESTS, clients=200, each=1)
    enforce = table("model", source=MODEL) + table("admission", enabled=False)
    enforce += table("canonicalize", mode="enforce") + table("shadow", sample=0)
    cases = {
        "300 KB": ("", burst),
        "1 MB": ("", replace(burst, prompt_bytes=976_000)),
        "300 KB, with `enforce`": (enforce, burst),
    }

    def longest_gap(starter: peers.Starter, load: Load) -> float:
        with bench.start(starter) as proxy, ThreadPoolExecutor() as pool:
            stream = pool.submit(bench.run, proxy, side)
            time.sleep(0.5)
            bench.run(proxy, load)
            return float(stream.result()["between_us"][2]) / 1000

    rows = []
    for name, (settings, load) in cases.items():
        # Text that the guard holds back would look like a stall.
        starters = (peers.nginx, bench.plumbline(settings + table("guard", max_hold="0s")))
        runs = [[longest_gap(it, load) for it in starters] for _ in range(bench.rounds)]
        theirs, ours = (median(gaps) for gaps in zip(*runs, strict=True))
        rows.append([name, f"{theirs:.0f}", f"{ours:.0f} ({ours / theirs:.2f}×)"])
    show(["longest gap in ms, beside requests of", "nginx", "Plumbline"], rows)


def in_instructions(bench: Bench) -> None:
    """Cachegrind's counts, which other load doesn't change. They leave out the kernel."""
    loads = {
        # Slowly enough that chunks still arrive one by one.
        "chunk": replace(STREAMS, words=100, gap_us=100_000),
        "request": replace(REQUESTS, each=100),
    }
    proxies: dict[str, tuple[str | Path, Callable[[Path], peers.Starter]]] = {
        "nginx": ("nginx", lambda program: partial(peers.nginx, program=program)),
        "Plumbline": (bench.folder / "plumbline", peers.plumbline),
    }

    def count(name: str, load: Load) -> list[int]:
        program, starter = proxies[name]
        with cachegrind.counting(program) as counted:
            with bench.start(starter(counted.program)) as proxy:
                bench.run(proxy, load)
            return counted.totals()

    def per_unit(name: str, load: Load) -> list[float]:
        half = replace(load, clients=load.clients // 2)
        pairs = zip(count(name, load), count(name, half), strict=True)
        return [(more - fewer) / (load.units - half.units) for more, fewer in pairs]

    rows = []
    for unit, load in loads.items():
        theirs, ours = (per_unit(name, load) for name in proxies)
        cells = [f"{a:,.0f} and {b:,.0f} ({b / a:.1f}×)" for a, b in zip(theirs, ours, strict=True)]
        rows.append([unit, *cells])
    show(["nginx and Plumbline, for a", *cachegrind.MEASURES], rows)


def beside_hyper_util(bench: Bench) -> None:
    """Plumbline's HTTP client and hyper-util's, each in the same bare forwarder."""

    @contextmanager
    def forwarder(client: str, backend: Server) -> Iterator[Server]:
        with listening([bench.folder / "examples/load", "forward", client, backend.url]) as server:
            yield server

    clients = ("hyper-util", "plumbline")
    compare(bench, {client: partial(forwarder, client) for client in clients})


@contextmanager
def listening(command: list[str | Path]) -> Iterator[Server]:
    with running(command) as server:
        port = server.wait_for(lambda: re.search(r"listening on (\d+)\n", server.log()))[1]
        server.url = f"http://127.0.0.1:{port}"
        yield server


def compare(bench: Bench, starters: dict[str, peers.Starter]) -> None:
    """Costs are also given as multiples of the first's."""
    first = next(iter(starters))
    runs, peaks = bench.take_turns(starters, (STREAMS, REQUESTS, SHORT_STREAMS))
    rows = [
        [name, cost(runs, name, first, STREAMS), cost(runs, name, first, REQUESTS), f"{peak:.0f}"]
        + added_delay(runs[name, SHORT_STREAMS], runs["direct", SHORT_STREAMS])
        for name, peak in peaks.items()
    ]
    show(["", "CPU µs per chunk", "per request", "peak MiB", *DELAYS], rows)


def with_and_without_checks(bench: Bench) -> None:
    """What the checks for broken answers add to a request with 30 tools and a call."""
    kinds = ("tool_call", "lost_call", "repeated_calls", "markup", "format", "empty", "gibberish")
    off = table("guard.checks", **dict.fromkeys(kinds, "off"))
    whole = Load(clients=32, each=300, words=32, gap_us=None, prompt_bytes=8_000, tools=30)
    loads = {
        "whole, 32 KB": whole,
        "whole, 300 KB": replace(whole, each=50, prompt_bytes=276_000),
        "streamed, 32 KB": replace(whole, clients=200, each=2, gap_us=25_000),
    }
    rows = []
    with bench.start(bench.plumbline(off)) as without, bench.start(bench.plumbline()) as checked:
        for name, load in loads.items():
            runs = [[bench.run(it, load) for it in (without, checked)] for _ in range(bench.rounds)]
            units = load.units / (load.clients * load.each)
            pair = [median(run[place]["cpu_us"] for run in runs) * units for place in (0, 1)]
            rows.append([name, f"{pair[0]:.0f}", f"{pair[1]:.0f} ({pair[1] / pair[0]:.2f}×)"])
        if checked.metrics().total("plumbline_broken_answers_total"):
            raise RuntimeError("a healthy answer was taken for broken")
    show(["CPU µs per request", "checks off", "checks on"], rows)


def at_ten_times(bench: Bench) -> None:
    body = Load(clients=1, each=100, words=32, gap_us=None, prompt_bytes=1_000_000)
    answer = Load(clients=10, each=4, words=10_000, gap_us=0)
    multiplexed = Load(clients=1_000, each=1, words=20, gap_us=1_000_000, http=2)
    # Over HTTP/1.1 a stream takes two of the process's files.
    most = min(10_000, (resource.getrlimit(resource.RLIMIT_NOFILE)[0] - FILES_KEPT) // 20 * 10)
    streams = replace(multiplexed, clients=most // 10, http=1)
    cases = {
        "1 and 10 MB bodies": (body, replace(body, prompt_bytes=10_000_000)),
        "10,000 and 100,000 chunks": (answer, replace(answer, words=100_000)),
        "1,000 and 10,000 streams, HTTP/2": (multiplexed, replace(multiplexed, clients=10_000)),
        f"{most // 10:,} and {most:,} streams, HTTP/1.1": (streams, replace(streams, clients=most)),
    }
    rows = []
    for name, loads in cases.items():
        cpu, memory = [], []
        for load in loads:
            with bench.start(bench.plumbline()) as proxy:
                seen = bench.run(proxy, load)
                if load.gap_us and seen["most_open"] < load.clients:
                    raise RuntimeError(f"only {seen['most_open']} streams were open at once")
                cpu.append(seen["cpu_us"] * load.units / 1e6)
                memory.append(peak_mib(proxy))
        rows.append([name, grown(cpu, ".2f"), grown(memory, ".0f")])
    show(["", "CPU seconds", "peak MiB"], rows)


def grown(pair: list[float], form: str) -> str:
    return f"{pair[0]:{form}} and {pair[1]:{form}} ({pair[1] / pair[0]:.1f}×)"


def with_a_model(bench: Bench) -> None:
    """The reference shares the proxy's one core, and has more work than it can do."""
    # The backend's words are random, so the reference would have it ejected.
    model = table("model", source=MODEL) + table("admission", enabled=False)
    enforce = model + table("canonicalize", mode="enforce")
    cases = {
        "no model": "",
        "canonicalizing, `auto`": model + table("shadow", sample=0),
        "canonicalizing, `enforce`": enforce + table("shadow", sample=0),
        "`enforce` and a busy shadow": enforce
        + table("shadow", sample=1, eject=False, device="cpu"),
    }
    direct = [bench.run(bench.backend, SHORT_STREAMS) for _ in range(bench.rounds)]
    rows = []
    for name, settings in cases.items():
        with bench.start(bench.plumbline(settings)) as proxy:
            assert isinstance(proxy, Proxy)
            proxy.wait_for(lambda: proxy.status()["reference"] != "starting")
            bench.run(proxy, replace(SHORT_STREAMS, each=1))
            reference = family(proxy.process.pid)[1:]
            began, before = time.monotonic(), cpu_seconds(reference)
            runs = [bench.run(proxy, SHORT_STREAMS, children=False) for _ in range(bench.rounds)]
            share = (cpu_seconds(reference) - before) / (time.monotonic() - began)
            if "enforce" in settings and not proxy.metrics().total(ENFORCED):
                raise RuntimeError("no prompt was enforced")
        rows.append([name, *added_delay(runs, direct), f"{share:.0%}"])
    show(["", *DELAYS, "the reference's share of the core"], rows)


ENFORCED = "plumbline_prompts_enforced_total"
PARTS = {
    "peers": beside_peers,
    "agent": for_an_agent,
    "burst": beside_a_burst,
    "counts": in_instructions,
    "client": beside_hyper_util,
    "checks": with_and_without_checks,
    "scale": at_ten_times,
    "shadow": with_a_model,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where cargo put the binaries")
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default, all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--beside", type=Path, help="another build, to run among the peers")
    args = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with ExitStack() as stack:
        with peers.on_core(peers.LOAD_CORE):
            backend = stack.enter_context(listening([args.folder / "examples/load", "backend"]))
        for part in args.parts or PARTS:
            PARTS[part](Bench(args.folder, backend, args.rounds, args.beside))


if __name__ == "__main__":
    main()
