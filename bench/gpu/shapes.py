"""The published shapes of the models that the benchmarks stand in for."""

from typing import Any

VOCAB = 151_936


def qwen3(layers: int, hidden: int, intermediate: int, heads: int, **rest: int) -> dict[str, int]:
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
# Each with its model type.
SHAPES = {
    "Qwen3-0.6B": ("qwen3", qwen3(28, 1024, 3072, 16)),
    "Qwen3-8B": ("qwen3", qwen3(36, 4096, 12288, 32)),
    "Qwen3-32B": ("qwen3", qwen3(64, 5120, 25600, 64)),
    "Qwen3-30B-A3B": ("qwen3_moe", qwen3(48, 2048, 6144, 32, num_key_value_heads=4, **EXPERTS)),
    "Qwen3.5-9B": ("qwen3_5_text", qwen3(32, 4096, 12288, 16, num_key_value_heads=4, **HYBRID)),
}


def random_model(name: str) -> Any:
    """transformers' model of that shape, in bf16 on the GPU."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, shape = SHAPES[name]
    with torch.device("cuda"):
        config = AutoConfig.for_model(model_type, **shape)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    # As in prefill.rs, so that tokens spread over all experts.
    for name, weight in model.named_parameters():
        if "num_experts" in shape and "layernorm" in name:
            weight.data.fill_(0.01)
    return model
