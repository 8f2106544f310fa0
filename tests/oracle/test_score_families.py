"""The Llama and Qwen families against transformers in fp32, on random checkpoints."""

import pytest
from checkpoints import SMALL, assert_matches, randomized, rewrite_as_version_4, save_random
from transformers import AutoConfig, AutoModelForImageTextToText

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
    "qwen3-null-truncate": ("qwen3", "float32", {"rope_parameters": YARN | {"truncate": None}}),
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
