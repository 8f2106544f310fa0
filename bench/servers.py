"""Starts servers on free loopback ports for the tests and benchmarks, and always stops them.

`data` is the test data folder, whose bin/ has the scripts that install and start real servers.

    with (
        spoilt(data, "rope") as checkpoint,
        real_server(data, "vllm", checkpoint) as faulty,
        serve(binary, backend("faulty", faulty)) as proxy,
    ):
        post(proxy.url + "/v1/chat/completions", request)
        proxy.metrics().total("plumbline_loops_total", backend="faulty")
"""

import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A first start installs the server and downloads the model.
START_SECONDS = 1200
REPLY_SECONDS = 600
STOP_SECONDS = 20
# For vLLM, where its rounding doesn't matter. Without AVX-512 its bf16 is many times slower.
FLOAT32 = "--dtype=float32"

T = TypeVar("T")
Json = dict[str, Any]


@dataclass
class Metrics:
    """A page in Prometheus's text format, as (name, labels, value)."""

    samples: list[tuple[str, dict[str, str], float]]

    @classmethod
    def parse(cls, page: str) -> "Metrics":
        lines = re.findall(r"^([\w:]+)(?:\{(.*)\})? (\S+)$", page, re.MULTILINE)
        label = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')
        return cls([(name, dict(label.findall(rest)), float(value)) for name, rest, value in lines])

    def total(self, metric: str, /, **labels: str) -> float:
        """The sum of the series that have these labels; 0 if there is none."""
        return sum(
            value
            for name, theirs, value in self.samples
            if name == metric and labels.items() <= theirs.items()
        )


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    log_file: Path
    url: str = ""

    def log(self) -> str:
        """Its stdout and stderr so far."""
        return self.log_file.read_text(errors="replace")

    def metrics(self) -> Metrics:
        return Metrics.parse(get(f"{self.url}/metrics"))

    def wait_for(self, condition: Callable[[], T | None], seconds: float = REPLY_SECONDS) -> T:
        """The condition's first true value. Fails at once if the server exits."""
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                code = self.process.returncode
                what = f"kept us waiting {seconds} s" if code is None else f"exited with {code}"
                raise RuntimeError(f"{self.process.args!r} {what}:\n{self.log()[-6000:]}")
            time.sleep(0.2)
        return value

    def kill(self) -> None:
        """Ends it and its children as a crash would."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@dataclass
class Proxy(Server):
    admin: str = ""

    def metrics(self) -> Metrics:
        return Metrics.parse(get(f"{self.admin}/metrics"))

    def status(self) -> Json:
        status: Json = json.loads(get(f"{self.admin}/status"))
        return status

    def states(self) -> dict[str, str]:
        """Each backend's state, by name."""
        return {entry["name"]: entry["state"] for entry in self.status()["backends"]}


@contextmanager
def spoilt(data: Path, fault: str, *more: str, model: str = MODEL) -> Iterator[Path]:
    """A temporary copy of the checkpoint with these faults."""
    with tempfile.TemporaryDirectory(prefix="plumbline-") as folder:
        source: str | Path = model
        for name in (fault, *more):
            target = Path(folder, name)
            subprocess.run([data / "bin/break-checkpoint", source, name, target], check=True)
            source = target
        yield target


@contextmanager
def real_server(
    data: Path,
    kind: Literal["vllm", "sglang", "llamacpp"],
    model: str | Path = MODEL,
    *args: str,
    name: str = MODEL,
) -> Iterator[Server]:
    """vLLM, SGLang or llama-server, ready to answer for `model` under `name`."""
    naming = "--alias" if kind == "llamacpp" else "--served-model-name"
    cache = Path(os.environ.get("PLUMBLINE_CACHE") or Path.home() / ".cache/plumbline-dev")
    with ExitStack() as stack:
        port = stack.enter_context(reserved_port())
        # The script converts the weights anew for each port, and leaves them behind.
        for leftover in (f"llamacpp-{port}.gguf", f"llamacpp-{port}.gguf.tmp"):
            stack.callback((cache / leftover).unlink, missing_ok=True)
        script = data / "bin/real-backend"
        server = stack.enter_context(running([script, kind, model, str(port), naming, name, *args]))
        server.url = f"http://127.0.0.1:{port}"
        server.wait_for(lambda: is_healthy(server.url), START_SECONDS)
        yield server


@contextmanager
def reference(
    binary: Path, model: str | Path = MODEL, *args: str, name: str = MODEL
) -> Iterator[Server]:
    """`plumbline reference`, ready to answer for `model` under `name`."""
    flags = [f"--model={model}", f"--served-model-name={name}", "--listen=127.0.0.1:0"]
    with running([binary, "reference", *flags, *args]) as server:
        ready = re.compile(r"^listening on (\S+)\n", re.MULTILINE)
        server.url = server.wait_for(lambda: ready.search(server.log()), START_SECONDS)[1]
        yield server


@contextmanager
def serve(binary: Path, config: str, *more: str, probed: bool = True) -> Iterator[Proxy]:
    """`plumbline serve` with this TOML. If `probed`, once no backend is still being probed."""
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as file:
        file.write(config)
        file.flush()
        flags = [f"--config={file.name}", "--listen=127.0.0.1:0", "--admin=127.0.0.1:0"]
        # After SIGTERM it would wait for load balancers to notice.
        with running([binary, "serve", *flags, *more], signal.SIGINT) as server:
            ready = re.compile(r"listening on (\S+), admin on (\S+)\s")
            url, admin = server.wait_for(lambda: ready.search(server.log()), START_SECONDS).groups()
            proxy = Proxy(server.process, server.log_file, url, admin)
            if probed:
                proxy.wait_for(lambda: "probing" not in proxy.states().values())
            yield proxy


def resident_peak_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def backend(name: str, server: Server, **keys: object) -> str:
    """A server's entry in the configuration file."""
    return table("[backends]", name=name, url=server.url, **keys)


def table(header: str, /, **keys: object) -> str:
    """A TOML table of strings, numbers, booleans and lists."""
    lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in keys.items())
    return f"[{header}]\n{''.join(lines)}"


def get(url: str) -> str:
    with DIRECT.open(url, timeout=REPLY_SECONDS) as response:
        return str(response.read(), "utf-8")


def post(url: str, body: Json) -> Json:
    headers = {"content-type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with DIRECT.open(request, timeout=REPLY_SECONDS) as response:
        reply: Json = json.load(response)
        return reply


# Loopback requests must not follow the environment's http_proxy.
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def is_healthy(url: str, path: str = "/health") -> bool:
    try:
        get(url + path)
    except OSError:
        return False
    return True


@contextmanager
def reserved_port() -> Iterator[int]:
    """A port that the kernel gives to nobody else during the minute that a server takes to bind."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        yield holder.getsockname()[1]


@contextmanager
def running(command: Sequence[str | Path], stop: int = signal.SIGTERM) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        # vLLM takes half a minute to import, in each of its processes: keep the bytecode, and
        # let the engine's process be its own worker.
        variables = {"PYTHONDONTWRITEBYTECODE": "", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        # In a group of its own, so that its workers can be stopped with it.
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | variables,
            process_group=0,
        )
        server = Server(process, Path(log.name))
        try:
            yield server
        finally:
            try:
                process.send_signal(stop)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(STOP_SECONDS)
            finally:
                server.kill()
