"""Real vLLM with SmolVLM expands images as `render` does."""

import base64
import io
import json
import subprocess

import numpy as np
import pytest
from canonical import render
from PIL import Image
from safetensors.numpy import save_file

import servers
from answers import ask
from servers import backend

pytestmark = pytest.mark.real

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def vllm(test_data):
    with servers.real_server(test_data, "vllm", MODEL, servers.FLOAT32, name=MODEL) as server:
        yield server


def image(width, height, kind="png"):
    file = io.BytesIO()
    Image.new("RGB", (width, height), "red").save(file, kind)
    url = f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


# The processor scales each image up to 2,048 pixels. A strip makes 5 tiles, and a square 17.
STRIP = image(128, 16)
CHATS = {
    "one": [user(STRIP, text("What is this?"))],
    "square": [user(text("What is this?"), image(64, 64))],
    "between_text": [user(text("Compare"), STRIP, text("with"), image(40, 100, "jpeg"), text("."))],
    "adjacent": [user(STRIP, image(16, 128), image(100, 30), text("Which is the widest?"))],
    "across_turns": [
        user(STRIP, text("What is this?")),
        {"role": "assistant", "content": [text("A red strip.")]},
        user(text("And this?"), image(30, 100)),
    ],
}


@pytest.mark.parametrize("name", CHATS)
def test_vllm_reports_the_ids_that_render_gives(plumbline, vllm, name):
    messages = CHATS[name]
    theirs = servers.post(f"{vllm.url}/tokenize", {"model": MODEL, "messages": messages})

    ours = render(plumbline, MODEL, messages)

    assert ours["token_ids"] == theirs["tokens"]
    assert ours["placeholders"]


def test_an_image_goes_through_the_proxy_and_its_prompt_is_found_canonical(plumbline, serve, vllm):
    proxy = serve(backend("vllm", vllm), model=MODEL)
    message = user(STRIP, text("What colour is this?"))
    extra = {"return_token_ids": True}

    answer = ask(
        proxy, message["content"], stream=True, model=MODEL, max_tokens=8, extra_body=extra
    )

    assert answer.text.strip()
    assert answer.parts[0].prompt_token_ids == render(plumbline, MODEL, [message])["token_ids"]

    def agreements():
        return proxy.metrics().total("plumbline_prompt_checks_total", result="same")

    proxy.wait_for(agreements)
    assert proxy.metrics().total("plumbline_prompt_mismatches_total") == 0


def test_the_reference_shadows_an_image_request(serve, vllm):
    proxy = serve(backend("vllm", vllm), model=MODEL, sample=1)

    ask(proxy, [STRIP, text("What colour is this?")], stream=True, model=MODEL, max_tokens=8)

    def checks(**labels):
        return proxy.metrics().total("plumbline_shadow_checks_total", **labels)

    proxy.wait_for(lambda: checks() >= 2 or proxy.metrics().total("plumbline_shadow_skipped_total"))
    assert (
        checks(check="first_token", result="match") == checks(check="answer", result="match") == 1
    )


@pytest.mark.parametrize("route", ["responses", "messages"])
def test_an_image_on_another_api_gets_every_check(serve, vllm, route):
    proxy = serve(backend("vllm", vllm), model=MODEL, sample=1)
    url, question = STRIP["image_url"]["url"], "What colour is this?"
    if route == "responses":
        picture = {"type": "input_image", "image_url": url, "detail": "auto"}
        turn = user(picture, {"type": "input_text", "text": question})
        fields = {"input": [turn], "max_output_tokens": 8}
    else:
        source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        turn = user({"type": "image", "source": source}, text(question))
        fields = {"messages": [turn], "max_tokens": 8}

    servers.post(f"{proxy.url}/v1/{route}", {"model": MODEL, "temperature": 0, **fields})

    def count(metric, **labels):
        return proxy.metrics().total(f"plumbline_{metric}_total", **labels)

    proxy.wait_for(lambda: count("shadow_checks") + count("shadow_skipped") >= 2)
    proxy.wait_for(lambda: count("prompt_checks") + count("prompts_skipped"))
    assert (count("shadow_checks", result="match"), count("prompt_checks", result="same")) == (2, 1)


def test_check_passes_the_server_and_fails_a_dump_of_wrong_embeddings(plumbline, vllm, tmp_path):
    request, dump = tmp_path / "request.json", tmp_path / "dump.safetensors"
    messages = [user(STRIP, text("What colour is this?"))]
    request.write_text(json.dumps({"messages": messages, "temperature": 0, "max_tokens": 8}))
    # Five tiles of 64 tokens, as wide as the language model.
    save_file({"embeddings": np.ones((5, 64, 576), np.float16)}, dump)
    flags = ["--backend", vllm.url, "--request", request, "--vision-embeddings", dump, "--json"]

    done = subprocess.run([plumbline, "check", "--model", MODEL, *flags], stdout=subprocess.PIPE)

    report = json.loads(done.stdout)
    assert done.returncode == 1 and report["requests"][0]["score"] == 0
    assert [(it["kind"], it["position"]) for it in report["findings"]] == [("vision", 0)]
