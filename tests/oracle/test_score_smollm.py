"""`plumbline score` on SmolLM2's real weights, against transformers in fp32."""

import json
import os
import pydoc_data.topics
import subprocess

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = os.environ.get("PLUMBLINE_DEVICE", "cpu")
LENGTHS = [1, 2, 5, 6, 17, 64, 257, 700, 2000]
CHAT = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


def score(plumbline, rows):
    command = [plumbline, "score", "--model", MODEL, "--device", DEVICE, "-"]
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    out = subprocess.run(command, input=lines, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line)["top"] for line in out.splitlines()]


@torch.inference_mode()
def logprobs(model, ids, lengths):
    """For each length, the logprobs of the token that follows that much of `ids`."""
    positions = torch.tensor(lengths) - 1
    return model(torch.tensor([ids]), logits_to_keep=positions).logits[0].log_softmax(-1)


def assert_matches(top, expected):
    ours = torch.tensor([token["logprob"] for token in top])
    assert (ours - expected[[token["id"] for token in top]]).abs().max() < 1e-3
    assert (ours - expected.topk(10).values).abs().max() < 1e-3
    print(f"largest error {(ours - expected.topk(10).values).abs().max():.1e}")


def test_prompts_of_1_to_2000_tokens(plumbline, model, tokenizer):
    ids = tokenizer(pydoc_data.topics.topics["types"][:15000]).input_ids[: max(LENGTHS)]
    assert len(ids) == max(LENGTHS)
    tops = score(plumbline, [{"token_ids": ids[:length]} for length in LENGTHS])
    for top, expected in zip(tops, logprobs(model, ids, LENGTHS), strict=True):
        assert_matches(top, expected)


def test_a_chat_request(plumbline, model, tokenizer):
    ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True).input_ids
    [top] = score(plumbline, [{"messages": CHAT}])
    assert_matches(top, logprobs(model, ids, [len(ids)])[0])
