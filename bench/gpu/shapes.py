"""The published shapes of the models that the benchmarks stand in for."""

from typing import Any

VOCAB = 151_936


def decoder(layers: int, hidden: int, intermediate: int, heads: int, **rest: int) -> dict[str, int]:
    return {
        "vocab_size": VOCAB,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
    } | rest


EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
HYBRID = {
    "vocab_size": 248_320,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
GPT_OSS = {
    "vocab_size": 201_088,
    "head_dim": 64,
    "sliding_window": 128,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
}
GEMMA = {
    "vocab_size": 262_144,
    "num_key_value_heads": 16,
    "head_dim": 256,
    "num_global_key_value_heads": 4,
    "global_head_dim": 512,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}
# Of each model's four layers, the first has an MLP and the others have experts.
DEEPSEEK = {
    "vocab_size": 129_280,
    "num_hidden_layers": 4,
    "first_k_dense_replace": 1,
    "hidden_size": 7168,
    "intermediate_size": 18_432,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "n_group": 8,
    "topk_group": 4,
}
GLM = DEEPSEEK | {
    "vocab_size": 154_880,
    "hidden_size": 6144,
    "intermediate_size": 12_288,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_group": 1,
    "topk_group": 1,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
}
NEMOTRON = {
    "vocab_size": 131_072,
    "num_key_value_heads": 2,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "n_group": 1,
    "topk_group": 1,
}
# Each with its model type.
SHAPES = {
    "Qwen3-0.6B": ("qwen3", decoder(28, 1024, 3072, 16)),
    "Qwen3-8B": ("qwen3", decoder(36, 4096, 12288, 32)),
    "Qwen3-32B": ("qwen3", decoder(64, 5120, 25600, 64)),
    "Qwen3-30B-A3B": ("qwen3_moe", decoder(48, 2048, 6144, 32, num_key_value_heads=4, **EXPERTS)),
    "Qwen3.5-9B": ("qwen3_5_text", decoder(32, 4096, 12288, 16, num_key_value_heads=4, **HYBRID)),
    "gpt-oss-20b": ("gpt_oss", decoder(24, 2880, 2880, 64, **GPT_OSS)),
    "Gemma-4-31B": ("gemma4_text", decoder(60, 5376, 21504, 32, **GEMMA)),
    "DeepSeek-V3": ("deepseek_v3", DEEPSEEK),
    "GLM-5": ("glm_moe_dsa", GLM),
    "Nemotron-3-Nano": ("nemotron_h", decoder(4, 2688, 1856, 32, **NEMOTRON)),
}
# What transformers is told beside the numbers, and networks.rs knows by the model type.
OTHER_KEYS: dict[str, dict[str, Any]] = {
    "gemma4_text": {"attention_k_eq_v": True},
    "nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"]},
}


def random_model(name: str, device: str = "cuda") -> Any:
    """transformers' model of that shape, in bf16."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, shape = SHAPES[name]
    with torch.device(device):
        config = AutoConfig.for_model(model_type, **shape, **OTHER_KEYS.get(model_type, {}))
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    # As in networks.rs, each token stays mostly its embedding, and so they spread over all experts.
    model.get_input_embeddings().weight.data.normal_()
    for name, weight in model.named_parameters():
        if "num_experts_per_tok" in shape and "norm" in name and "self_attn" not in name:
            weight.data.fill_(0.01)
    return model
