"""`serve` shadows live requests on the GPU, and outlives a full card and a dead reference.

The backend is `plumbline reference` on the CPU, with the same random checkpoint or a spoilt copy.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import time
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
CONFIG = """
listen = "127.0.0.1:0"
admin = "127.0.0.1:0"

[shadow]
sample = 1.0
device = "cuda"
gpu_share = 0.5

[admission]
enabled = false
"""


@pytest.fixture
def model(checkpoint):
    """A small Qwen3 with a token for each printable character, so that any answer is valid text."""
    folder = checkpoint("qwen3", vocab_size=95, num_hidden_layers=2, eos_token_id=94)
    tokenizer = Tokenizer(models.BPE({chr(33 + i): i for i in range(94)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")
    wrapped.chat_template = TEMPLATE
    wrapped.save_pretrained(folder)
    return folder


def eventually(probe, seconds=40):
    deadline = time.monotonic() + seconds
    while not (result := probe()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result


class Proxy:
    def __init__(self, start, model, backend_model):
        _, [backend] = start(
            "reference",
            "--model",
            backend_model,
            "--device=cpu",
            "--listen=127.0.0.1:0",
            "--served-model-name=m",
        )
        config = model.parent / "plumbline.toml"
        config.write_text(CONFIG)
        self.process, [self.url, self.admin] = start(
            "serve", "--config", config, "--model", model, "--backend", backend
        )
        self.asked = 0
        eventually(lambda: self.metric("reference_up"))

    def ask(self):
        self.asked += 1
        content = "".join(f"{n * self.asked}," for n in range(20 * self.asked % 190))
        body = {"model": "m", "messages": [{"role": "user", "content": content}], "max_tokens": 4}
        headers = {"content-type": "application/json"}
        request = urllib.request.Request(
            self.url + "/v1/chat/completions", json.dumps(body).encode(), headers
        )
        assert json.load(urllib.request.urlopen(request))["choices"][0]["finish_reason"]

    def metric(self, name, *labels):
        lines = urllib.request.urlopen(self.admin + "/metrics").read().decode().splitlines()
        chosen = (line for line in lines if line.startswith(f"plumbline_shadow_{name}"))
        return sum(float(line.split()[-1]) for line in chosen if all(x in line for x in labels))

    def checks(self, result, check="first_token"):
        return self.metric("checks_total", f'result="{result}"', f'check="{check}"')

    def reference_pid(self):
        threads = Path(f"/proc/{self.process.pid}/task").iterdir()
        [pid] = [pid for thread in threads for pid in (thread / "children").read_text().split()]
        return int(pid)


@pytest.fixture
def start(plumbline, tmp_path):
    """Starts a command of the binary, and gives its process and its addresses."""

    def run(*arguments):
        log = tmp_path / f"{arguments[0]}.log"
        with log.open("w") as out:
            process = stack.enter_context(
                subprocess.Popen([plumbline, *arguments], stdout=out, stderr=out)
            )
        stack.callback(lambda: print(log.read_text()))
        stack.callback(process.kill)
        line = eventually(lambda: re.search(r"listening on .*\n", log.read_text()))[0]
        return process, re.findall(r"http://[\d.:]+", line)

    with ExitStack() as stack:
        yield run


def test_a_healthy_backend_matches_before_and_after_the_reference_is_killed(start, model, held_mib):
    proxy = Proxy(start, model, model)
    assert held_mib(proxy.reference_pid()) == 0
    for _ in range(10):
        proxy.ask()
    eventually(lambda: proxy.checks("match") == 10 and proxy.checks("match", "answer"))
    assert proxy.metric("first_token_kl_sum") < 1e-4
    assert 0 < held_mib(proxy.reference_pid()) <= 3072

    os.kill(proxy.reference_pid(), signal.SIGKILL)
    eventually(lambda: proxy.ask() or proxy.checks("match") > 10)
    assert held_mib(proxy.reference_pid()) > 0
    assert proxy.checks("mismatch") == proxy.checks("mismatch", "answer") == 0


def test_a_backend_with_the_wrong_rope_base_mismatches(start, model):
    spoilt = shutil.copytree(model, model.with_name("spoilt"))
    config = json.loads((spoilt / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] = 10.0
    (spoilt / "config.json").write_text(json.dumps(config))
    proxy = Proxy(start, model, spoilt)
    eventually(lambda: proxy.ask() or proxy.checks("mismatch") >= 3)


@pytest.mark.parametrize("free_mib", [100, 620], ids=["no room for CUDA", "no room for the model"])
def test_a_full_card_costs_samples_until_it_has_room(start, model, free_mib):
    proxy = Proxy(start, model, model)
    pid = proxy.reference_pid()
    torch.cuda.empty_cache()
    hog = torch.empty(
        torch.cuda.mem_get_info()[0] - (free_mib << 20), dtype=torch.uint8, device="cuda"
    )
    proxy.ask()
    eventually(lambda: proxy.metric("skipped_total"))
    assert proxy.checks("match") == 0

    del hog
    torch.cuda.empty_cache()
    eventually(lambda: proxy.ask() or proxy.checks("match"))
    assert proxy.reference_pid() == pid
