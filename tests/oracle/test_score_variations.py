"""The families that vary the block, against transformers in fp32, on random checkpoints.

Windows, runs and indexers' budgets are much shorter than the rows, which span several passes.
"""

import copy
import re

import pytest
import torch
import transformers
from checkpoints import (
    SMALL,
    assert_matches,
    edit_config,
    randomized,
    read_weights,
    save_random,
    score,
    write_like,
)
from transformers import AutoConfig, AutoModelForImageTextToText

SHAPES = [(1, 0), (3, 2), (30, 245), (70, 9)]
IDS = {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
SLIDING, FULL = "sliding_attention", "full_attention"
YARN = {
    "rope_type": "yarn",
    "rope_theta": 5e4,
    "factor": 16.0,
    "original_max_position_embeddings": 64,
}
SCALED_YARN = YARN | {"mscale": 1.0, "mscale_all_dim": 0.8}
HALF_ROPE = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 3e4, "partial_rotary_factor": 0.5}
}
LOCAL = {"num_local_experts": 10, "num_experts_per_tok": 3, "intermediate_size": 64}
ROUTED = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "routed_scaling_factor": 1.7,
}
GROUPS = {"n_group": 3, "topk_group": 2}
GRANITE = {
    "head_dim": 32,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.07,
    "logits_scaling": 1.6,
}
LATENT = ROUTED | {
    "num_key_value_heads": 6,
    "head_dim": 16,
    "q_lora_rank": 64,
    "kv_lora_rank": 96,
    "qk_nope_head_dim": 40,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "first_k_dense_replace": 1,
}
DEEPSEEK = LATENT | GROUPS | {"n_shared_experts": 2, "rope_parameters": SCALED_YARN}
INDEXER = {"index_topk": 21, "index_head_dim": 32, "index_n_heads": 40}
GEMMA = {
    "layer_types": [SLIDING, SLIDING, FULL],
    "sliding_window": 37,
    "final_logit_softcapping": 4.0,
}
GEMMA4 = GEMMA | {
    "global_head_dim": 128,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + i / 20 for i in range(12)],
    "long_factor": [1 + i * i / 4 for i in range(12)],
}
MINISTRAL = {
    "rope_parameters": YARN | {"llama_4_scaling_beta": 0.2, "mscale": 1.0, "mscale_all_dim": 1.0}
}
SPARSE, HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"

# Each case is a model type, and what its config adds to SMALL.
CASES = {
    "granite": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite-moe": ("granitemoe", GRANITE | LOCAL | {"tie_word_embeddings": True}),
    "mixtral": ("mixtral", LOCAL | {"sliding_window": 50}),
    "ministral3": ("ministral3", MINISTRAL),
    "phi3": (
        "phi3",
        {
            "head_dim": 32,
            "original_max_position_embeddings": 100,
            "rope_parameters": LONGROPE,
            "sliding_window": 200,
        },
    ),
    "qwen3-next": (
        "qwen3_next",
        {
            "layer_types": ["linear_attention", FULL, "linear_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 6,
            "linear_key_head_dim": 24,
            "linear_value_head_dim": 40,
            "num_experts": 9,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 64,
            "mlp_only_layers": [1],
        },
    ),
    "glm4.5": ("glm4_moe", ROUTED | GROUPS | {"attention_bias": True, "use_qk_norm": True}),
    "minimax-m2": ("minimax_m2", LOCAL | HALF_ROPE),
    "minimax-m3": (
        "minimax_m3_vl_text",
        LOCAL
        | HALF_ROPE
        | {
            "dense_intermediate_size": 128,
            "shared_intermediate_size": 64,
            "swiglu_limit": 2.0,
            "mlp_layer_types": ["dense", "sparse", "sparse"],
            "layer_types": [FULL, "minimax_m3_sparse", "minimax_m3_sparse"],
            "index_n_heads": 2,
            "index_head_dim": 48,
            "index_block_size": 12,
            "index_topk_blocks": 5,
            "index_local_blocks": 2,
        },
    ),
    "deepseek-v3": ("deepseek_v3", DEEPSEEK),
    "deepseek-v3-plain-queries": (
        "deepseek_v3",
        DEEPSEEK
        | {
            "q_lora_rank": None,
            "rope_interleave": False,
            "attention_bias": True,
            "norm_topk_prob": False,
        },
    ),
    "glm4.7-flash": ("glm4_moe_lite", LATENT),
    "deepseek-v3.2": ("deepseek_v32", DEEPSEEK | INDEXER),
    "glm5": ("glm_moe_dsa", LATENT | INDEXER | {"indexer_types": ["full", "full", "shared"]}),
    "deepseek-v4": (
        "deepseek_v4",
        ROUTED
        | INDEXER
        | {
            "intermediate_size": 64,
            "num_key_value_heads": 1,
            "partial_rotary_factor": 0.25,
            "q_lora_rank": 64,
            "o_groups": 3,
            "o_lora_rank": 32,
            "sliding_window": 19,
            "swiglu_limit": 2.0,
            "rope_parameters": YARN,
            "mlp_layer_types": ["hash_moe", "moe", "moe"],
            "layer_types": [SLIDING, SPARSE, HEAVY],
        },
    ),
    "gpt-oss": (
        "gpt_oss",
        LOCAL | {"sliding_window": 37, "rope_parameters": YARN | {"truncate": False}},
    ),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {
            "query_pre_attn_scalar": 400,
            "rope_parameters": {
                SLIDING: {"rope_type": "default", "rope_theta": 2e4},
                FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e5},
            },
        },
    ),
    "gemma4": ("gemma4_text", GEMMA4),
    "gemma4-moe": (
        "gemma4_text",
        GEMMA4
        | {
            "enable_moe_block": True,
            "num_experts": 9,
            "top_k_experts": 3,
            "moe_intermediate_size": 64,
        },
    ),
    "gemma4-small": (
        "gemma4_text",
        GEMMA4
        | {
            "num_hidden_layers": 5,
            "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
            "attention_k_eq_v": False,
            "num_kv_shared_layers": 3,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 24,
            "vocab_size_per_layer_input": SMALL["vocab_size"],
        },
    ),
    "gemma4-unified": ("gemma4_unified_text", GEMMA4),
    "nemotron3": (
        "nemotron_h",
        ROUTED
        | GROUPS
        | {
            "layers_block_type": ["linear_attention", "moe", FULL, "mlp", "linear_attention"],
            "mamba_num_heads": 12,
            "mamba_head_dim": 24,
            "ssm_state_size": 40,
            "n_groups": 3,
            "moe_latent_size": 64,
            "moe_shared_expert_intermediate_size": 96,
            "use_mamba_kernels": False,
            # Servers don't keep a step above this.
            "time_step_min": 1e-12,
        },
    ),
}


def save(folder, case, dtype="bfloat16", **options):
    model_type, settings = CASES[case]
    save_random(folder, model_type, dtype, IDS | settings, **options)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_every_position(plumbline, tmp_path, case):
    assert_matches(plumbline, save(tmp_path, case), SHAPES)


def renamed(weights, *replacements):
    for pattern, replacement in replacements:
        weights = {re.sub(pattern, replacement, name): value for name, value in weights.items()}
    return weights


# For each case: the keys that only transformers writes, and what its maker writes in their place.
MAKERS_KEYS = {
    "minimax-m2": (["rope_parameters"], {"rotary_dim": 32, "rope_theta": 3e4}),
    "glm5": (["indexer_types", "mlp_layer_types"], {"index_topk_freq": 4}),
    "gemma3": (
        ["rope_parameters", "layer_types"],
        {
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "rope_theta": 5e5,
            "rope_local_base_freq": 2e4,
            "sliding_window_pattern": 3,
        },
    ),
    "gemma4": (["per_layer_config"], {"global_head_dim": 128, "num_global_key_value_heads": 1}),
    "nemotron3": (["layers_block_type"], {"hybrid_override_pattern": "ME*-M"}),
    "deepseek-v4": (
        [
            "rope_parameters",
            "layer_types",
            "mlp_layer_types",
            "compress_rates",
            "partial_rotary_factor",
        ],
        {
            "rope_scaling": YARN,
            "rope_theta": 1e4,
            "compress_ratios": [0, 4, 128, 0],
            "num_hash_layers": 1,
            "qk_rope_head_dim": 16,
        },
    ),
}
DEEPSEEKS_NAMES = [
    (r"^model\.", ""),
    ("embed_tokens", "embed"),
    (r"hc_head\.hc_", "hc_head_"),
    (r"attn\.norm", "attn.kv_norm"),
]


@pytest.mark.parametrize("case", MAKERS_KEYS)
def test_a_config_as_its_maker_writes_it(plumbline, tmp_path, case):
    saved, (without, keys) = save(tmp_path / "saved", case), MAKERS_KEYS[case]
    weights = renamed(read_weights(saved), *DEEPSEEKS_NAMES * (case == "deepseek-v4"))
    published = write_like(saved, tmp_path / "published", weights, without=without, **keys)
    assert_matches(plumbline, published, SHAPES, oracle=saved)


TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
QWEN_ROPE = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [4, 6, 6]}
}
WITH_TOWERS = {
    "gemma3": (CASES["gemma3"][1] | {"final_logit_softcapping": None}, {"vision_config": TOWER}),
    "gemma4": (CASES["gemma4-small"][1] | {"pad_token_id": 0}, {"vision_config": TOWER}),
    "kimi_k25": (DEEPSEEK, {"vision_config": TOWER, "projection_hidden_size": 32}),
    "minimax_m3_vl": (
        CASES["minimax-m3"][1],
        {"vision_config": TOWER, "projector_hidden_size": 32},
    ),
    "mistral3": (
        MINISTRAL | {"model_type": "ministral3"},
        {"vision_config": TOWER, "image_token_index": 5000},
    ),
    "qwen2_5_vl": (
        QWEN_ROPE | {"head_dim": 32},
        {"vision_config": {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32}},
    ),
    "qwen3_asr": (
        {},
        {
            "audio_config": {
                "d_model": 32,
                "encoder_layers": 1,
                "encoder_attention_heads": 2,
                "downsample_hidden_size": 8,
            }
        },
    ),
}


def save_with_tower(folder, model_type):
    text, others = copy.deepcopy(WITH_TOWERS[model_type])
    config = AutoConfig.for_model(model_type, text_config=SMALL | IDS | text, **others)
    if model_type == "qwen3_asr":
        loader = transformers.Qwen3ASRForConditionalGeneration
        model = loader(config)
    else:
        loader = AutoModelForImageTextToText
        model = loader.from_config(config)
    randomized(model).bfloat16().save_pretrained(folder)
    return loader


@pytest.mark.parametrize("model_type", WITH_TOWERS)
def test_text_through_a_model_with_a_tower(plumbline, tmp_path, model_type, capfd):
    assert_matches(plumbline, tmp_path, SHAPES, save_with_tower(tmp_path, model_type))
    assert "WARN" not in capfd.readouterr().err


def test_qwen3_asr_as_a_thinker(plumbline, tmp_path):
    saved = tmp_path / "saved"
    loader = save_with_tower(saved, "qwen3_asr")
    weights = renamed(read_weights(saved), (r"^model\.language_model", "thinker.model"))
    thinker = {"text_config": AutoConfig.from_pretrained(saved).text_config.to_dict()}
    published = write_like(
        saved, tmp_path / "published", weights, without=["text_config"], thinker_config=thinker
    )
    assert_matches(plumbline, published, SHAPES, loader, saved)


def test_hunyuan_image_computes_as_hunyuan_moe(plumbline, tmp_path):
    saved = tmp_path / "saved"
    save_random(saved, "hunyuan_v1_moe", "bfloat16", {"num_experts": 5, "moe_topk": 2})
    weights = renamed(read_weights(saved), ("embed_tokens", "wte"), (r"model\.norm", "model.ln_f"))
    for name in list(weights):
        if name.endswith("q_proj.weight"):
            parts = [weights.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
            by_kv_head = torch.cat([part.unflatten(0, (2, -1)) for part in parts], 1)
            weights[name.replace("q_proj", "qkv_proj")] = by_kv_head.flatten(0, 1)
        elif name.endswith("up_proj.weight"):
            parts = [weights.pop(name), weights.pop(name.replace("up_proj", "gate_proj"))]
            weights[name.replace("up_proj", "gate_and_up_proj")] = torch.cat(parts)
    keys = {
        "model_type": "hunyuan_image_3_moe",
        "architectures": ["HunyuanImage3ForCausalMM"],
        "attention_head_dim": 64,
        "moe_intermediate_size": [328] * 3,
        "num_shared_expert": [1] * 3,
        "rope_scaling": {"type": "custom", "alpha": 1.0},
    }
    published = write_like(saved, tmp_path / "published", weights, without=["head_dim"], **keys)
    assert_matches(plumbline, published, SHAPES, oracle=saved)


def test_gpt_oss_clamps_its_experts(plumbline, tmp_path):
    saved = save(tmp_path / "saved", "gpt-oss")
    gains = {"gate_up_proj": 5, "down_proj": 0.05}
    weights = {k: v * gains.get(k.rsplit(".", 1)[1], 1) for k, v in read_weights(saved).items()}
    assert_matches(plumbline, write_like(saved, tmp_path / "loud", weights), SHAPES)


def test_longrope_follows_a_server_whose_longest_sequence_is_known(plumbline, tmp_path):
    save(tmp_path, "phi3")
    rows = [{"token_ids": list(range(50))}]
    short = score(plumbline, tmp_path, rows)
    as_vllm = [
        score(plumbline, tmp_path, rows, "--config-overrides", f'{{"max_model_len": {n}}}')
        for n in (100, 101)
    ]
    edit_config(tmp_path, rope_parameters=LONGROPE | {"short_factor": LONGROPE["long_factor"]})
    assert as_vllm == [short, score(plumbline, tmp_path, rows)]
    assert as_vllm[0] != as_vllm[1]
