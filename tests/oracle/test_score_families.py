"""Every family against transformers in fp32, on seeded random checkpoints that transformers saved.

Nothing is downloaded. PLUMBLINE_DEVICE picks the device (default: cpu).
"""

import contextlib
import copy
import json
import os
import subprocess

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

DEVICE = os.environ.get("PLUMBLINE_DEVICE", "cpu")
TOLERANCE = 1e-3
SHAPES = [(1, 0), (3, 2), (40, 300), (513, 0), (130, 19)]
SMALL = {
    "vocab_size": 1003,
    "hidden_size": 192,
    "intermediate_size": 328,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 4.0,
    "original_max_position_embeddings": 256,
}
TUNED_YARN = YARN | {
    "beta_fast": 16,
    "beta_slow": 2,
    "mscale": 1.3,
    "mscale_all_dim": 0.7,
    "truncate": False,
}
WINDOW = {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1}

# Each case is a model type, the checkpoint's format, and what its config adds to SMALL.
DENSE = {
    "llama": ("llama", "bfloat16", {"tie_word_embeddings": True}),
    "llama-biases": ("llama", "float16", {"attention_bias": True, "mlp_bias": True}),
    "llama-odd-heads": ("llama", "float32", {"head_dim": 80, "num_key_value_heads": 6}),
    "llama-3": ("llama", "bfloat16", {"rope_parameters": LLAMA3, "head_dim": 128}),
    "llama-linear": (
        "llama",
        "float32",
        {"rope_parameters": {"rope_type": "linear", "factor": 2.5}},
    ),
    "llama-dynamic": (
        "llama",
        "float16",
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    ),
    "mistral": ("mistral", "bfloat16", {"sliding_window": 37}),
    "mistral-no-window": ("mistral", "float16", {"sliding_window": None}),
    "qwen2": ("qwen2", "bfloat16", {"num_key_value_heads": 1}),
    "qwen2-window": ("qwen2", "float32", WINDOW),
    "qwen3": ("qwen3", "bfloat16", {"tie_word_embeddings": True, "head_dim": 128}),
    "qwen3-yarn": ("qwen3", "bfloat16", {"rope_parameters": YARN}),
    "qwen3-tuned-yarn": ("qwen3", "float16", {"rope_parameters": TUNED_YARN} | WINDOW),
}

EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 72}
HUNYUAN = {
    "num_experts": 8,
    "moe_topk": [2, 3, 1],
    "intermediate_size": 88,
    "rope_parameters": {"rope_type": "dynamic", "alpha": 1000.0, "factor": 1.0},
}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
HYBRID_MOE = HYBRID | EXPERTS | {"shared_expert_intermediate_size": 104}
SPARSE = {
    "qwen3-moe": ("qwen3_moe", "bfloat16", EXPERTS | {"norm_topk_prob": True}),
    "qwen3-moe-dense-layer": ("qwen3_moe", "float16", EXPERTS | {"mlp_only_layers": [1]}),
    "qwen3-moe-window": ("qwen3_moe", "float32", EXPERTS | WINDOW | {"decoder_sparse_step": 2}),
    "hunyuan-moe": ("hunyuan_v1_moe", "bfloat16", HUNYUAN),
    "qwen3.5": ("qwen3_5_text", "bfloat16", HYBRID | {"tie_word_embeddings": True}),
    "qwen3.5-odd-heads": (
        "qwen3_5_text",
        "float32",
        HYBRID
        | {"linear_key_head_dim": 24, "linear_value_head_dim": 40, "linear_conv_kernel_dim": 3},
    ),
    "qwen3.5-moe": ("qwen3_5_moe_text", "bfloat16", HYBRID_MOE | {"head_dim": 256}),
}


def save_random(folder, model_type, dtype, settings, **options):
    """Writes a sharded checkpoint in which every weight matters: no flat softmax, no unit norm."""
    config = AutoConfig.for_model(model_type, **copy.deepcopy(SMALL | settings))
    model = randomized(AutoModelForCausalLM.from_config(config)).to(getattr(torch, dtype))
    model.save_pretrained(folder, max_shard_size="1MB", **options)


def randomized(model):
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            inputs = weight[0].numel() if weight.ndim > 3 else weight.shape[-1]
            weight.data.normal_(std=1.5 * inputs**-0.5)
        elif name.endswith("A_log"):
            # From heads that forget at once to heads that remember the whole prompt.
            weight.data = torch.linspace(-7, 2, len(weight))
        else:
            weight.data.normal_(mean=float("norm" in name and "bias" not in name), std=0.3)
    return model


def rewrite_as_version_4(folder):
    """Moves RoPE's settings to where transformers 4 kept them, and drops what it didn't write."""
    path = folder / "config.json"
    config = json.loads(path.read_text())
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    rope["type"] = rope.pop("rope_type")
    config["rope_scaling"] = None if rope["type"] == "default" else rope
    config["torch_dtype"] = config.pop("dtype")
    config.pop("layer_types", None)
    path.write_text(json.dumps(config))


def score(plumbline, folder, rows, *flags):
    command = [plumbline, "score", "--model", folder, "--device", DEVICE, "--top", "5", "-", *flags]
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    out = subprocess.run(command, input=lines, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line) for line in out.splitlines()]


def top_error(top, expected):
    ours = torch.tensor([token["logprob"] for token in top])
    same_ids = ours - expected[[token["id"] for token in top]]
    same_ranks = ours - expected.topk(5).values
    return torch.cat([same_ids, same_ranks]).abs().max().item()


@torch.inference_mode()
def assert_matches(plumbline, folder, shapes=SHAPES, loader=AutoModelForCausalLM, oracle=None):
    """Scores one batch with these lengths of prompt and answer, at every answer position."""
    model = loader.from_pretrained(oracle or folder, dtype=torch.float32)
    drawn = [draw(model, prompt, answer) for prompt, answer in shapes]
    assert_scores(score(plumbline, folder, [row for row, _ in drawn]), drawn)


def draw(model, prompt, answer):
    """A random row and its logits. No router meets a near tie, which may break either way."""
    gaps = []

    def watch(router, _, output):
        ranked = output[0].topk(router.top_k + 1).values
        gaps.append((ranked[:, -2] - ranked[:, -1]).min())

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith("mlp.gate"):
                hooks.enter_context(module.register_forward_hook(watch))
        while True:
            gaps.clear()
            ids = torch.randint(SMALL["vocab_size"], [1, prompt + answer])
            logits = model(ids, logits_to_keep=answer + 1).logits[0]
            if all(gap > 3e-4 for gap in gaps):
                return {
                    "token_ids": ids[0, :prompt].tolist(),
                    "answer_ids": ids[0, prompt:].tolist(),
                }, logits


def assert_scores(lines, rows_with_logits):
    errors = []
    for scores, (row, logits) in zip(lines, rows_with_logits, strict=True):
        answer = row["answer_ids"]
        expected = logits.log_softmax(-1)
        errors.append(top_error(scores["top"], expected[0]))
        assert [position["token"]["id"] for position in scores.get("answer", [])] == answer
        for index, position in enumerate(scores.get("answer", [])):
            errors.append(top_error(position["top"], expected[index]))
            errors.append(abs(position["token"]["logprob"] - expected[index, answer[index]].item()))
            errors.append(abs(position["log_sum_exp"] - logits[index].logsumexp(0).item()))
    print(f"largest error {max(errors):.1e}")
    assert max(errors) < TOLERANCE


@pytest.mark.parametrize("case", DENSE)
def test_dense(plumbline, tmp_path, case):
    save_random(tmp_path, *DENSE[case])
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert_matches(plumbline, tmp_path)


@pytest.mark.parametrize(
    "case", ["llama-3", "llama-linear", "mistral", "qwen2-window", "qwen3-yarn"]
)
def test_a_config_from_transformers_4(plumbline, tmp_path, case):
    save_random(tmp_path, *DENSE[case])
    rewrite_as_version_4(tmp_path)
    assert_matches(plumbline, tmp_path)


@pytest.mark.parametrize("case", SPARSE)
def test_experts_and_hybrids(plumbline, tmp_path, case):
    save_random(tmp_path, *SPARSE[case])
    assert_matches(plumbline, tmp_path)


@pytest.mark.parametrize("case", ["qwen3-moe", "qwen3.5-moe"])
def test_fused_experts(plumbline, tmp_path, case):
    save_random(tmp_path, *SPARSE[case], save_original_format=False)
    assert "experts.gate_up_proj" in (tmp_path / "model.safetensors.index.json").read_text()
    assert_matches(plumbline, tmp_path)


@pytest.mark.parametrize(("model_type", "text"), [("qwen3_5", HYBRID), ("qwen3_5_moe", HYBRID_MOE)])
def test_text_through_a_vision_model(plumbline, tmp_path, model_type, text):
    vision = {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "out_hidden_size": 192,
    }
    config = AutoConfig.for_model(model_type, text_config=SMALL | text, vision_config=vision)
    randomized(AutoModelForImageTextToText.from_config(config)).bfloat16().save_pretrained(tmp_path)
    assert_matches(plumbline, tmp_path, loader=AutoModelForImageTextToText)


def test_a_prompt_of_32768_tokens(plumbline, tmp_path):
    narrow = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    rope = {"rope_parameters": YARN | {"original_max_position_embeddings": 16384}}
    save_random(tmp_path, "qwen3", "bfloat16", narrow | rope | {"max_position_embeddings": 65536})
    assert_matches(plumbline, tmp_path, shapes=[(32768, 8)])
