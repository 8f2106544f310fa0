"""`plumbline reference` generating with SmolLM2, against transformers and vLLM's captures."""

import json
import subprocess
import urllib.error
import urllib.request

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPTURES = [
    "chat",
    "chat-continue",
    "chat-logprobs",
    "chat-logprobs-tokens-as-ids",
    "chat-stream",
    "chat-stream-continue",
    "chat-stream-length",
    "chat-stream-logprobs",
    "chat-stream-multibyte",
    "chat-stream-stop-string",
    "chat-stream-token-ids",
    "chat-stream-usage",
    "error-image-on-text-model",
    "error-top-logprobs-too-many",
    "error-unknown-model",
]


@pytest.fixture(scope="module")
def url(plumbline):
    command = [plumbline, "reference", "--model", MODEL, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()
    assert server.returncode == 0


@torch.inference_mode()
def test_greedy_generation_under_a_repetition_penalty(url):
    messages = [{"role": "user", "content": "Tell me about dogs, and why dogs like other dogs."}]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    expected = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).generate(
        **prompt,
        max_new_tokens=40,
        repetition_penalty=1.3,
        output_logits=True,
        return_dict_in_generate=True,
    )
    ids = expected.sequences[0, prompt.input_ids.shape[1] :]

    answer = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions.create(
        model=MODEL,
        messages=messages,
        temperature=0,
        max_tokens=40,
        logprobs=True,
        extra_body={"repetition_penalty": 1.3},
    )
    assert answer.choices[0].message.content == tokenizer.decode(ids, skip_special_tokens=True)
    entries = answer.choices[0].logprobs.content
    for entry, token, logits in zip(entries, ids, expected.logits, strict=True):
        assert entry.id == token
        assert abs(entry.logprob - logits[0].log_softmax(-1)[token]) < 1e-3


def objects(body):
    if not body.startswith("data: "):
        return [json.loads(body)]
    assert body.endswith("data: [DONE]\n\n")
    return [json.loads(event.removeprefix("data: ")) for event in body.split("\n\n")[:-2]]


def fields(value, path=""):
    """Every path that leads to something other than null, with its type."""
    if isinstance(value, dict):
        return {field for key in value for field in fields(value[key], f"{path}.{key}")}
    if isinstance(value, list):
        return {field for item in value for field in fields(item, f"{path}[]")}
    return set() if value is None else {(path, type(value))}


def meaning(objects):
    """What a client makes of a reply, however it was cut into chunks."""
    if error := objects[0].get("error"):
        return error["code"], error["type"]
    choices = [choice for item in objects for choice in item["choices"]]
    counts = ["prompt_tokens", "completion_tokens", "total_tokens"]
    return {
        "text": "".join(c.get("delta", c.get("message")).get("content", "") for c in choices),
        "ids": [token for c in choices for token in c.get("token_ids") or []],
        "finish": [(c["finish_reason"], c["stop_reason"]) for c in choices if c["finish_reason"]],
        "prompt": objects[0]["prompt_token_ids"],
        "usage": [objects[-1].get("usage", {}).get(count) for count in counts],
    }


@pytest.mark.parametrize("name", CAPTURES)
def test_the_reply_is_what_vllm_sent(url, test_data, name):
    folder = test_data / "captures/vllm"
    [captured] = folder.glob(f"{name}.response.*")
    body = (folder / f"{name}.request.json").read_bytes()
    try:
        response = urllib.request.urlopen(f"{url}/v1/chat/completions", body)
    except urllib.error.HTTPError as error:
        response = error
    ours, theirs = objects(response.read().decode()), objects(captured.read_text())
    assert meaning(ours) == meaning(theirs)
    differences = {path for path, _ in fields(ours) ^ fields(theirs)}
    assert all(path.endswith(("logprobs[].id", "content[].id", ".param")) for path in differences)
