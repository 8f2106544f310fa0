"""The published shapes of the models that the benchmarks stand in for."""

from typing import Any, NamedTuple


class Shape(NamedTuple):
    layers: int
    hidden: int
    intermediate: int
    heads: int


SHAPES = {
    "Qwen3-0.6B": Shape(28, 1024, 3072, 16),
    "Qwen3-8B": Shape(36, 4096, 12288, 32),
    "Qwen3-32B": Shape(64, 5120, 25600, 64),
}
VOCAB = 151_936


def random_model(name: str) -> Any:
    """transformers' model of that shape, in bf16 on the GPU."""
    import torch
    from transformers import AutoModelForCausalLM, Qwen3Config

    shape = SHAPES[name]
    config = Qwen3Config(
        vocab_size=VOCAB,
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_attention_heads=shape.heads,
        num_key_value_heads=8,
        head_dim=128,
    )
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
