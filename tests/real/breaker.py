"""Breaks a real server's stream at an exact word, which killing the server can't do."""

import http.client
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from servers import REPLY_SECONDS


def _text_of(event):
    """What an event of any API adds to the answer."""
    delta = event.get("delta", "")
    texts = [delta if isinstance(delta, str) else delta.get("text")]
    for choice in event.get("choices", []):
        texts.append(choice.get("text") or choice.get("delta", {}).get("content"))
    return "".join(filter(None, texts))


@contextmanager
def breaking(server, after, *, without=()):
    """The URL of a relay to `server` that hangs up once a stream's text contains `after`.

    It leaves the fields in `without` out of requests.
    """

    class Relay(BaseHTTPRequestHandler):
        def do_GET(self):
            self.relay(None)

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            self.relay(json.dumps({key: request[key] for key in request if key not in without}))

        def relay(self, body):
            address = server.url.removeprefix("http://")
            upstream = http.client.HTTPConnection(address, timeout=REPLY_SECONDS)
            upstream.request(self.command, self.path, body, {"content-type": "application/json"})
            with upstream.getresponse() as response, suppress(ConnectionError):
                self.send_response(response.status)
                self.send_header("content-type", response.getheader("content-type", "text/plain"))
                self.end_headers()
                text = ""
                for line in response:
                    self.wfile.write(line)
                    if line.startswith(b"data: {"):
                        text += _text_of(json.loads(line.removeprefix(b"data: ")))
                    elif after in text:
                        break
            upstream.close()

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{relay.server_port}"
        finally:
            relay.shutdown()
