"""Starts Plumbline and its peers in front of one backend, each on the same core."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from servers import Server, backend, is_healthy, reserved_port, running, serve

CACHE = Path(os.environ.get("PLUMBLINE_CACHE", Path.home() / ".cache/plumbline-dev"))
LOAD_CORE, PROXY_CORE = sorted(os.sched_getaffinity(0))[:2]

Starter = Callable[[Server], AbstractContextManager[Server]]

NGINX = """
daemon off; worker_processes 1; pid nginx.pid; error_log stderr;
events { worker_connections 8192; }
http {
  access_log off; client_max_body_size 64m; client_body_buffer_size 16m;
  client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t;
  scgi_temp_path t; keepalive_requests 1000000;
  upstream b { server BACKEND; keepalive 256; keepalive_requests 1000000; }
  server {
    listen 127.0.0.1:PORT;
    location / {
      proxy_pass http://b; proxy_http_version 1.1; proxy_set_header Connection "";
      proxy_buffering off;
    }
  }
}
"""


@contextmanager
def on_core(core: int) -> Iterator[None]:
    """Processes that are started within inherit this core."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {core})
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def plumbline(binary: Path, settings: str = "") -> Starter:
    return lambda server: serve(binary, settings + backend("backend", server))


@contextmanager
def nginx(server: Server, program: str | Path = "nginx") -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder, reserved_port() as port:
        address = server.url.removeprefix("http://")
        Path(folder, "conf").write_text(
            NGINX.replace("BACKEND", address).replace("PORT", f"{port}")
        )
        with _listening([program, "-e", "stderr", "-p", folder, "-c", "conf"], port) as proxy:
            yield proxy


def vllm_router(server: Server) -> AbstractContextManager[Server]:
    return _router([_installed("vllm-router", "0.1.17"), "--log-level=error"], server)


def smg(server: Server) -> AbstractContextManager[Server]:
    flags = ["--backend=vllm", "--disable-tokenizer-autoload", "--history-backend=none"]
    return _router([_installed("smg", "1.13.0"), "launch", "--log-level=warn", *flags], server)


@contextmanager
def _router(command: Sequence[str | Path], server: Server) -> Iterator[Server]:
    with reserved_port() as port, reserved_port() as metrics:
        flags = ["--host=127.0.0.1", f"--port={port}", "--policy=round_robin"]
        flags += ["--prometheus-host=127.0.0.1", f"--prometheus-port={metrics}"]
        with _listening([*command, *flags, "--worker-urls", server.url], port, "/readiness") as up:
            yield up


@contextmanager
def _listening(command: Sequence[str | Path], port: int, path: str = "/health") -> Iterator[Server]:
    with running(command) as proxy:
        proxy.url = f"http://127.0.0.1:{port}"
        proxy.wait_for(lambda: is_healthy(proxy.url, path), 120)
        yield proxy


def _installed(package: str, version: str) -> Path:
    """The package's program, in a virtual environment of its own."""
    home = CACHE / f"{package}-{version}"
    if not (home / "bin" / package).exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([home / "bin/pip", "install", "-q", f"{package}=={version}"], check=True)
    return home / "bin" / package
