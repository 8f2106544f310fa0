"""Both precisions against transformers, and the memory budget against the driver's count."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

UNEVEN = [(1, 1), (1178, 200), (63, 130), (2500, 300), (129, 1)]
MODELS = {
    "qwen3": {"num_hidden_layers": 28, "num_key_value_heads": 8, "tie_word_embeddings": True},
    "qwen2": {"head_dim": 64},
    "llama": {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 3},
    "mistral": {"sliding_window": 700},
    "qwen3_5_text": {"head_dim": 256},
}


def random_rows(shapes):
    ids = random.Random(0).choices
    return [
        {"token_ids": ids(range(32003), k=prompt), "answer_ids": ids(range(32003), k=answer)}
        for prompt, answer in shapes
    ]


@torch.inference_mode()
def transformers_logprobs(folder, rows, dtype):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).cuda()
    logprobs = []
    for row in rows:
        answer = torch.tensor(row["answer_ids"], device="cuda")
        ids = torch.tensor([row["token_ids"] + row["answer_ids"][:-1]], device="cuda")
        logits = model(ids, logits_to_keep=len(answer), use_cache=False).logits[0]
        logprobs.append(logits.float().log_softmax(-1).gather(1, answer[:, None])[:, 0])
    return torch.cat(logprobs).cpu()


@pytest.mark.parametrize("model_type", MODELS)
def test_exact_is_as_good_as_fp32_and_fast_as_bf16(checkpoint, score, model_type):
    folder, rows = checkpoint(model_type, **MODELS[model_type]), random_rows(UNEVEN)
    truth = transformers_logprobs(folder, rows, torch.float32)
    bf16 = (transformers_logprobs(folder, rows, torch.bfloat16) - truth).abs()
    exact = (score(folder, rows, "--precision", "exact")[0] - truth).abs()
    fast = (score(folder, rows, "--precision", "fast")[0] - truth).abs()
    for name, errors in {"exact": exact, "fast": fast, "transformers bf16": bf16}.items():
        print(f"{model_type}, {name}: mean {errors.mean():.1e}, largest {errors.max():.1e}")
    assert exact.max() < 1e-3
    assert fast.mean() <= bf16.mean() and fast.norm() <= bf16.norm()


def test_the_longest_prompt_and_many_other_lengths_stay_within_a_tight_budget(checkpoint, score):
    folder = checkpoint("qwen3", num_hidden_layers=28)
    lengths = random.Random(1)
    shapes = [(int(1.1**n), lengths.randint(1, 300)) for n in range(108)]
    rows = random_rows([(32768, 50), *shapes])
    resident, resident_peak = score(folder, rows)
    streamed, peak = score(folder, rows, "--gpu-memory", "1280MiB", "--pinned-memory", "64MiB")
    print(f"{peak} MiB streamed, {resident_peak} MiB resident")
    assert 0 < peak <= 1280 < resident_peak <= 3072
    assert (streamed - resident).abs().max() < 1e-3
