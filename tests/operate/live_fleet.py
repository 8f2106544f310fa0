"""A small fleet for Prometheus to scrape: real proxies before a real, tiny model."""

import http.client
import json
import socket
import subprocess
import tempfile
import threading
import urllib.parse
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import servers

HIDDEN = 16
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def write_model(folder, *, is_broken=False):
    """A random one-layer Llama that speaks in letters. Broken, one of its signs is wrong."""
    folder.mkdir()
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: id for id, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": len(symbols) + 1,
        "hidden_size": HIDDEN,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 60_000,
        "eos_token_id": len(symbols),
    }
    (folder / "config.json").write_text(json.dumps(config))
    naming = {"chat_template": TEMPLATE, "eos_token": "<end>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(naming))

    layer, table = "model.layers.0", (len(symbols) + 1, HIDDEN)
    shapes = {"model.embed_tokens": table, "lm_head": table, "model.norm": HIDDEN}
    shapes |= {f"{layer}.{name}_layernorm": HIDDEN for name in ("input", "post_attention")}
    shapes |= {f"{layer}.self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"}
    shapes |= {f"{layer}.mlp.{name}_proj": (HIDDEN, HIDDEN) for name in ("gate", "up", "down")}
    random = np.random.default_rng(0)
    weights = {name: random.uniform(-1, 1, shape) for name, shape in shapes.items()}
    weights["lm_head"] *= [[8 * (s.isascii() and s.isalpha())] for s in [*symbols, "<end>"]]
    weights[f"{layer}.mlp.down_proj"] *= -1 if is_broken else 1
    tensors = {f"{name}.weight": value.astype(np.float32) for name, value in weights.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


@contextmanager
def moody(server):
    """The URL of a relay to `server` that loops or fails when a request's `user` says so."""

    class Relay(BaseHTTPRequestHandler):
        def do_GET(self):
            self.relay(None)

        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            mood = json.loads(body).get("user")
            if mood == "fail":
                self.answer(500, "application/json", b"{}")
            elif mood == "loop":
                words = ("The keeper climbed the stairs each evening, " * 40).split()
                deltas = [{"role": "assistant"}, *({"content": f" {word}"} for word in words)]
                choices = [{"index": 0, "delta": delta} for delta in deltas]
                choices[-1]["finish_reason"] = "length"
                chunks = ({"id": "1", "choices": [choice]} for choice in choices)
                events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
                self.answer(200, "text/event-stream", events.encode())
            else:
                self.relay(body)

        def relay(self, body):
            upstream = http.client.HTTPConnection(server.url.removeprefix("http://"))
            upstream.request(self.command, self.path, body, {"content-type": "application/json"})
            with upstream.getresponse() as response:
                kind = response.getheader("content-type", "text/plain")
                self.answer(response.status, kind, response.read())
            upstream.close()

        def answer(self, status, kind, body):
            with suppress(ConnectionError):
                self.send_response(status)
                self.send_header("content-type", kind)
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *args):
            pass

    class Listener(ThreadingHTTPServer):
        request_queue_size = 128

    with Listener(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{relay.server_port}"
        finally:
            relay.shutdown()


class Prometheus(servers.Server):
    def ask(self, route, **parameters):
        query = urllib.parse.urlencode(parameters)
        return json.loads(servers.get(f"{self.url}/api/v1/{route}?{query}"))["data"]

    def query(self, promql):
        """Each series' labels and value."""
        found = self.ask("query", query=promql)["result"]
        return [(series["metric"], float(series["value"][1])) for series in found]

    def is_ready(self):
        with suppress(OSError):
            return servers.get(f"{self.url}/-/ready")


@contextmanager
def prometheus(targets, rules):
    """Scrapes each (proxy, labels) every second."""
    groups = [
        {"targets": [proxy.admin.removeprefix("http://")], "labels": labels}
        for proxy, labels in targets
    ]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(rules)],
        "scrape_configs": [{"job_name": "plumbline", "static_configs": groups}],
    }
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as name, open(Path(name, "log"), "wb") as log:
        Path(name, "prometheus.yml").write_text(json.dumps(config))
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        command = ["prometheus", *flags, f"--web.listen-address={address}"]
        process = subprocess.Popen(command, cwd=name, stdout=log, stderr=log, process_group=0)
        server = Prometheus(process, Path(log.name), f"http://{address}")
        try:
            server.wait_for(server.is_ready, 120)
            yield server
        finally:
            server.kill()
