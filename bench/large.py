"""What rescuing a large answer or a large request costs the proxy. Needs Linux.

    python bench/large.py target/release/plumbline [memory] [stall]

`memory` is the growth of the proxy's resident peak, over the size of an answer with 20 logprobs.
`stall` is the longest gap in one stream, while another request has 20 images of 5 MB. The proxy
runs on one core, and the backends and the clients on another.
"""

import argparse
import json
import multiprocessing
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPResponse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median
from threading import Event, Thread

import peers
from proxy import peak_mib, show
from servers import Json, Proxy, serve, table

CHAT = "/v1/chat/completions"
WORDS = sorted(set(Path(__file__).with_name("rescue-prompts.txt").read_text().lower().split()))
WORDS = [word for word in WORDS if word.isalpha()]
IMAGES, IMAGE_BYTES = 20, 5_000_000
TICK_SECONDS = 0.005

_ONE = {"token": " the", "logprob": -1.2345678, "bytes": [32, 116, 104, 101]}
LOGPROB = json.dumps(_ONE | {"top_logprobs": [_ONE] * 20}, separators=(",", ":"))


def words(count: int, loops: bool = False) -> list[str]:
    chosen = [f" {word}" for word in random.Random(1).choices(WORDS, k=count)]
    return chosen[:50] + [" and so on"] * (count - 50) if loops else chosen


def choice(field: str, text: str, tokens: int, finish: str | None) -> str:
    """A response with one choice, which has the logprobs of so many tokens."""
    logprobs = {"content": "@"} if tokens else None
    own = {"index": 0, field: {"content": text}, "logprobs": logprobs, "finish_reason": finish}
    usage = {"prompt_tokens": 9, "completion_tokens": tokens} if finish else None
    body = json.dumps({"id": "c", "model": "m", "choices": [own], "usage": usage})
    return body.replace('"@"', f"[{','.join([LOGPROB] * tokens)}]")


class Backend(BaseHTTPRequestHandler):
    """Does what the header `x-NAME` says, where NAME is its own. It never parses a request."""

    name = ""

    def log_message(self, format: str, *args: object) -> None:
        pass

    def do_GET(self) -> None:
        self.reply("application/json", json.dumps({"data": [{"id": "m", "owned_by": "vllm"}]}))

    def do_POST(self) -> None:
        left, tail, is_stream = int(self.headers["content-length"]), b"", False
        while left and (piece := self.rfile.read(min(left, 1 << 16))):
            left, tail = left - len(piece), tail[-16:] + piece
            is_stream |= b'"stream":true' in tail
        order, _, count = self.headers.get(f"x-{self.name}", "answer 0").partition(" ")
        with suppress(ConnectionError):
            if self.path != CHAT:
                self.send_error(404)
            elif is_stream:
                self.stream(order, int(count or 0))
            else:
                text = "".join(words(int(count or 0) or 1, loops=order == "loop"))
                finish = "length" if order == "loop" else "stop"
                self.reply("application/json", choice("message", text, int(count or 0), finish))

    def stream(self, order: str, tokens: int) -> None:
        self.reply("text/event-stream", "")
        for word in words(tokens or (10**6 if order == "tick" else 20)):
            self.wfile.write(f"data: {choice('delta', word, min(tokens, 1), None)}\n\n".encode())
            if order == "tick":
                time.sleep(TICK_SECONDS)
        if order != "cut":
            self.wfile.write(f"data: {choice('delta', '', 0, 'stop')}\n\ndata: [DONE]\n\n".encode())

    def reply(self, content_type: str, body: str) -> None:
        self.send_response(200)
        self.send_header("content-type", content_type)
        self.end_headers()
        self.wfile.write(body.encode())


@contextmanager
def backend(name: str, role: str) -> Iterator[str]:
    """Gives its entry in the configuration file. It has a process of its own."""
    with ThreadingHTTPServer(("127.0.0.1", 0), type(name, (Backend,), {"name": name})) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
        process.start()
        try:
            url = f"http://127.0.0.1:{server.server_port}"
            yield table("[backends]", name=name, url=url, role=role)
        finally:
            process.kill()


@contextmanager
def proxy_with(binary: Path, **guard: object) -> Iterator[Proxy]:
    settings = table("admission", enabled=False) + table("guard", **guard)
    with (
        backend("a", "serve") as a,
        backend("b", "fallback") as b,
        peers.on_core(peers.PROXY_CORE),
        serve(binary, settings + a + b) as proxy,
        peers.on_core(peers.LOAD_CORE),
    ):
        yield proxy


def ask(proxy: Proxy, body: bytes, a: str, b: str = "answer") -> HTTPResponse:
    connection = HTTPConnection(proxy.url.removeprefix("http://"), timeout=600)
    connection.request("POST", CHAT, body, {"content-type": "application/json", "x-a": a, "x-b": b})
    return connection.getresponse()


def request(content: object, **fields: object) -> bytes:
    messages = [{"role": "user", "content": content}]
    return json.dumps({"model": "m", "messages": messages} | fields, separators=(",", ":")).encode()


def memory(args: argparse.Namespace) -> None:
    healthy, looping = f"answer {args.tokens}", f"loop {args.tokens}"
    cases: dict[str, tuple[Json, str, str, bytes]] = {
        "relayed": ({}, healthy, healthy, b'"stop"'),
        "moved for a loop": ({}, looping, healthy, b'"stop"'),
        "moved and ended": ({}, looping, looping, b"plumbline:loop"),
        "assembled from a stream": ({"stream_upstream": True}, healthy, healthy, b'"stop"'),
    }
    size, rows = args.tokens * len(LOGPROB) / 2**20, []
    for name, (guard, a, b, expected) in cases.items():
        with proxy_with(args.binary, **guard) as proxy:
            before = peak_mib(proxy)
            reply = ask(proxy, request("Go on.", logprobs=True, top_logprobs=20), a, b)
            if expected not in reply.read():
                raise RuntimeError(f"{name}: status {reply.status}, and no {expected!r}")
            grown = peak_mib(proxy) - before
        rows.append([name, f"{grown:.0f}", f"{grown / size:.1f}×"])
    show([f"an answer of {size:.0f} MiB", "peak MiB", "over its size"], rows)


def longest_gap(proxy: Proxy, body: bytes, order: str) -> float:
    """In ms, of a stream that runs for as long as `body` is being answered."""
    is_done, gaps = Event(), [0.0]
    side = ask(proxy, request("Go on.", stream=True), "tick")
    side.readline()  # The wait for its first chunk is no gap.

    def watch() -> None:
        last = time.monotonic()
        while side.readline() and not is_done.is_set():
            now = time.monotonic()
            gaps.append(now - last)
            last = now

    watcher = Thread(target=watch)
    watcher.start()
    answer = ask(proxy, body, order).read()
    is_done.set()
    watcher.join()
    side.close()
    if b'"stop"' not in answer or (b"rescued" in answer) != (order == "cut"):
        raise RuntimeError(f"unexpected answer: {answer[-500:]!r}")
    return max(gaps) * 1000


def stall(args: argparse.Namespace) -> None:
    url = "data:image/png;base64," + "A" * IMAGE_BYTES
    parts = [{"type": "image_url", "image_url": {"url": url}}] * IMAGES
    body = request(parts, stream=True, stream_options={"include_usage": True})
    # Text that the guard holds back would look like a stall.
    with proxy_with(args.binary, on_loop="off") as proxy:
        rounds = [
            [longest_gap(proxy, body, order) for order in ("answer", "cut")]
            for _ in range(args.rounds)
        ]
    plain, rescued = (median(gaps) for gaps in zip(*rounds, strict=True))
    row = [f"{plain:.0f}", f"{rescued:.0f}", f"{rescued / plain:.1f}×"]
    show(["longest gap in ms, with no rescue", "with one", "ratio"], [row])


PARTS = {"memory": memory, "stall": stall}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default, all")
    parser.add_argument("--tokens", type=int, default=100_000, help="in the large answer")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with peers.on_core(peers.LOAD_CORE):
        for part in args.parts or PARTS:
            PARTS[part](args)


if __name__ == "__main__":
    main()
