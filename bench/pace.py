"""Plays a real server's streams at a set number of chunks a second.

A CPU can't write 50 tokens a second for several clients. Greedy answers don't change, so each
distinct request is generated once, and from then on is played from memory.
"""

import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from servers import DIRECT, REPLY_SECONDS, Server


@dataclass
class Recording:
    """One response, which may still be arriving."""

    status: int
    content_type: str
    lines: list[bytes] = field(default_factory=list)
    is_complete: bool = False


class Pacer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, server: Server) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.upstream = server.url
        self.rate = float("inf")
        self.recordings: dict[tuple[str, bytes | None], Recording] = {}

    def recording(self, path: str, body: bytes | None) -> Recording:
        if known := self.recordings.get((path, body)):
            return known
        headers = {"content-type": "application/json"}
        try:
            request = urllib.request.Request(self.upstream + path, body, headers)
            response = DIRECT.open(request, timeout=REPLY_SECONDS)
        except urllib.error.HTTPError as refusal:
            response = refusal
        made = Recording(response.status, response.headers["content-type"])
        self.recordings[path, body] = made

        def record() -> None:
            with response, suppress(OSError):
                for line in response:
                    made.lines.append(line)
            made.is_complete = True

        threading.Thread(target=record, daemon=True).start()
        return made

    def is_idle(self) -> bool:
        return all(it.is_complete for it in list(self.recordings.values()))


class Handler(BaseHTTPRequestHandler):
    server: Pacer

    def do_GET(self) -> None:
        self.play(None)

    def do_POST(self) -> None:
        self.play(self.rfile.read(int(self.headers["content-length"])))

    def play(self, body: bytes | None) -> None:
        recording, sent = self.server.recording(self.path, body), 0
        with suppress(OSError):
            self.send_response(recording.status)
            self.send_header("content-type", recording.content_type)
            self.end_headers()
            while not recording.is_complete or sent < len(recording.lines):
                if sent == len(recording.lines):
                    time.sleep(0.01)
                    continue
                if recording.lines[sent].startswith(b"data: {"):
                    time.sleep(1 / self.server.rate)
                self.wfile.write(recording.lines[sent])
                sent += 1

    def log_message(self, format: str, *args: object) -> None:
        pass


@contextmanager
def paced(server: Server) -> Iterator[Pacer]:
    with Pacer(server) as pacer:
        threading.Thread(target=pacer.serve_forever, daemon=True).start()
        try:
            yield pacer
        finally:
            pacer.shutdown()
