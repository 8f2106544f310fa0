"""Real vLLM with SmolVLM expands images as `render` does."""

import base64
import io

import pytest
from canonical import render
from PIL import Image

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
