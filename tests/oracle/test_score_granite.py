"""`plumbline score` on a real mixture of experts, against transformers in fp32."""

import pydoc_data.topics

import pytest
import torch
from checkpoints import NearTies, assert_scores, score
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.mark.slow
@torch.inference_mode()
def test_every_position_of_rows_without_a_near_tie(plumbline):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer, drawn = AutoTokenizer.from_pretrained(MODEL), []
    for _, text in sorted(pydoc_data.topics.topics.items()):
        ids = tokenizer(text).input_ids[:64]
        with NearTies() as ties:
            logits = model(torch.tensor([ids])).logits[0]
        if not ties.found:
            drawn.append(({"token_ids": ids[:1], "answer_ids": ids[1:]}, logits))
        if len(drawn) == 6:
            break
    assert len(drawn) == 6
    assert_scores(score(plumbline, MODEL, [row for row, _ in drawn]), drawn)
