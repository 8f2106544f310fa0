"""As much of a pod as runs without a kubelet: a rendered container, a Service, and an engine.

A container is the real binary under bubblewrap: PID 1, its own user, a read-only root, and its
volumes at their paths. It shares the host's loopback, so only its addresses are rewritten.
"""

import itertools
import json
import re
import select
import socket
import socketserver
import threading
import urllib.error
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from manifests import containers, run, tool

import servers
from servers import MODEL, REPLY_SECONDS, running

NAMESPACES = ["--unshare-user", "--unshare-pid", "--as-pid-1", "--die-with-parent"]
SYSTEM = [f"--ro-bind-try {path} {path}" for path in ("/usr", "/bin", "/lib", "/lib64", "/etc/ssl")]
ROOT = " ".join([*SYSTEM, "--proc /proc --dev /dev"]).split()


@contextmanager
def contained(binary, rendered, name, volumes, addresses):
    """Runs a container. `volumes` has a folder for each volume; `addresses` replaces text."""
    if run("bwrap", *NAMESPACES, *ROOT, "true", check=False).returncode != 0:
        pytest.skip("needs user namespaces")
    container = containers(rendered.pod(name))[name]
    context = container["securityContext"]
    command = [tool("bwrap"), *NAMESPACES, *ROOT, "--ro-bind", binary, "/app/plumbline"]
    command += ["--uid", str(context["runAsUser"]), "--gid", str(context["runAsGroup"])]
    for mount in container["volumeMounts"]:
        folder = volumes / mount["name"]
        folder.mkdir(parents=True, exist_ok=True)
        command += ["--ro-bind" if mount.get("readOnly") else "--bind", folder, mount["mountPath"]]
    if context["readOnlyRootFilesystem"]:
        command += ["--remount-ro", "/"]
    # If it did look for Hugging Face, it would find a closed port.
    variables = rendered.environment(container) | {"HF_ENDPOINT": "http://127.0.0.1:0"}
    command += ["--clearenv", *(word for item in variables.items() for word in ("--setenv", *item))]
    args = [readdressed(arg, addresses) for arg in container["args"]]
    with running([*command, "/app/plumbline", *args]) as server:
        yield server


def readdressed(text, addresses):
    for old, new in addresses.items():
        text = re.sub(old, new, text)
    return re.sub(r"\[::\]:\d+", "127.0.0.1:0", text)


class Sidecar(servers.Proxy):
    """The sidecar of a rendered pod, and what the kubelet would do to that pod."""

    @classmethod
    @contextmanager
    def start(cls, binary, rendered, volumes, addresses):
        pod = rendered.pod()
        [config] = [volume["name"] for volume in pod["spec"]["volumes"] if "configMap" in volume]
        project(volumes / config, readdressed(rendered.config(), addresses))
        with contained(binary, rendered, "plumbline", volumes, addresses) as server:
            ready = re.compile(r"listening on (http://[\d.:]+), admin on (http://[\d.:]+)")
            sidecar = cls(server.process, server.log_file)
            sidecar.url, sidecar.admin = server.wait_for(
                lambda: ready.search(server.log())
            ).groups()
            sidecar.container, sidecar.engine = containers(pod).values()
            try:
                yield sidecar
            finally:
                print(server.log())

    def passes(self, handler):
        """Whether a probe's or a hook's GET succeeds."""
        action = handler["httpGet"]
        try:
            servers.get({8000: self.url, 9090: self.admin}[action["port"]] + action["path"])
        except urllib.error.HTTPError:
            return False
        return True

    def is_ready(self):
        return self.passes(self.container["readinessProbe"])

    def run_own_hook(self):
        parent = self.process.pid
        [pid] = Path(f"/proc/{parent}/task/{parent}/children").read_text().split()
        enter = [
            f"--target={pid}",
            "--user",
            "--mount",
            "--pid",
            "--root",
            "--preserve-credentials",
        ]
        run("nsenter", *enter, *self.container["lifecycle"]["preStop"]["exec"]["command"])

    def run_engines_hook(self):
        return self.passes(self.engine["lifecycle"]["preStop"])


def project(folder, config):
    """Writes a ConfigMap's volume as the kubelet does: a new folder, then one swap of a link."""
    version = f"..{len(list(folder.glob('..*')))}"
    (folder / version).mkdir(parents=True)
    (folder / version / "plumbline.toml").write_text(config)
    (folder / "..next").symlink_to(version)
    (folder / "..next").replace(folder / "..data")
    with suppress(FileExistsError):
        (folder / "plumbline.toml").symlink_to("..data/plumbline.toml")


@contextmanager
def serving(server):
    server.url = f"http://127.0.0.1:{server.server_address[1]}"
    with server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Service(socketserver.ThreadingTCPServer):
    """Gives each connection to the next of its `endpoints`, or closes it if there is none."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.endpoints, self.turns = [], itertools.count()

    def finish_request(self, client, _):
        if not (endpoints := self.endpoints):
            return
        port = int(endpoints[next(self.turns) % len(endpoints)].url.rsplit(":")[-1])
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as endpoint:
            while True:
                [source, *_], _, _ = select.select([client, endpoint], [], [])
                if not (data := source.recv(65536)):
                    return
                (endpoint if source is client else client).sendall(data)


class Engine(ThreadingHTTPServer):
    """Answers `QUESTION` with its `words`. A stream waits after the first until `go` is set."""

    QUESTION = "Which pod is this?"

    def __init__(self, words):
        super().__init__(("127.0.0.1", 0), _Answer)
        self.words, self.asked, self.go = words, 0, threading.Event()
        self.go.set()


class _Answer(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply("application/json")
        self.wfile.write(json.dumps({"data": [{"id": MODEL}]}).encode())

    def do_POST(self):
        text = self.rfile.read(int(self.headers["content-length"])).decode()
        # Plumbline's own probes and token counts are refused, and not counted.
        if Engine.QUESTION not in text or json.loads(text).get("max_tokens") == 1:
            return self.send_error(400)
        self.server.asked += 1
        words = [f"{word} " for word in self.server.words]
        if not json.loads(text).get("stream"):
            self.reply("application/json")
            message = {"role": "assistant", "content": "".join(words)}
            return self.wfile.write(self.completion("", message=message, finish_reason="stop"))
        self.reply("text/event-stream")
        for word in words:
            self.event(delta={"content": word}, finish_reason=None)
            self.server.go.wait(REPLY_SECONDS)
        self.event(delta={}, finish_reason="stop")
        self.wfile.write(b"data: [DONE]\n\n")

    def reply(self, content_type):
        self.send_response(200)
        self.send_header("content-type", content_type)
        self.end_headers()

    def event(self, **choice):
        self.wfile.write(b"data: %s\n\n" % self.completion(".chunk", **choice))

    def completion(self, suffix, **choice):
        body = {"id": "1", "object": f"chat.completion{suffix}", "created": 1, "model": MODEL}
        return json.dumps(body | {"choices": [{"index": 0} | choice]}).encode()

    def log_message(self, *_):
        pass
