"""Quantized checkpoints, against the weights that their makers' own libraries unpack.

Each matrix is packed and unpacked by its format's library. The packed checkpoint must then score
exactly as the unpacked one does, and as transformers does on that one.
"""

import importlib.metadata
import runpy

import pytest
import test_score_variations as variations
import torch
from checkpoints import assert_matches, read_weights, save_random, score, write_like
from test_score_families import EXPERTS


def one_file_of(package, path):
    """Runs a file alone, as these packages don't import beside today's transformers."""
    try:
        return runpy.run_path(str(importlib.metadata.distribution(package).locate_file(path)))
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"needs {package}")


def transformers_unpack(packed, scale):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None)._dequantize_one(packed, scale, torch.float32)


def random_bits(shape, dtype):
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(
        dtype
    )


def exponents(shape, size):
    """E8M0 scales for elements whose products with them should be about `size`."""
    return (torch.randint(-1, 2, shape) + 127 + int(size.log2())).to(torch.uint8)


def block_fp8(weight):
    blocks = weight.unflatten(-1, (-1, 64)).unflatten(-3, (-1, 32))
    scale = blocks.abs().amax((-3, -1)) / 448
    packed = (blocks / scale[..., None, :, None]).reshape(weight.shape).to(torch.float8_e4m3fn)
    return {"weight": packed, "weight_scale_inv": scale}, transformers_unpack(packed, scale)


def fp8_with_exponents(name, block, dtype):
    def pack(weight):
        packed = (weight / weight.std() * 40).to(torch.float8_e4m3fn)
        grid = [side // size for side, size in zip(weight.shape, block, strict=True)]
        scale = exponents(grid, weight.std() / 64).view(dtype)
        return {"weight": packed, name: scale}, transformers_unpack(packed, scale)

    return pack


def deepseek_fp4(weight):
    rows, columns = weight.shape
    packed = random_bits((rows, columns // 2), torch.int8)
    scale = exponents((rows, columns // 32), weight.std() / 6).view(torch.float8_e8m0fnu)
    return {"weight": packed, "scale": scale}, transformers_unpack(packed, scale)


def awq(weight):
    unpack = one_file_of("autoawq", "awq/utils/packing_utils.py")["dequantize_gemm"]
    rows, columns = weight.shape
    stored = {
        "qweight": random_bits((columns, rows // 8), torch.int32),
        "qzeros": random_bits((columns // 32, rows // 8), torch.int32),
        "scales": (torch.rand(columns // 32, rows) * weight.std() / 4).half(),
    }
    return stored, unpack(stored["qweight"], stored["qzeros"], stored["scales"].float(), 4, 32).T


def gptq(bits, shuffled):
    def pack(weight):
        library = one_file_of("auto-gptq", "auto_gptq/nn_modules/qlinear/qlinear_cuda.py")
        rows, columns = weight.shape
        layer = library["QuantLinear"](bits, 32, columns, rows, bias=False)
        layer.qweight = random_bits(layer.qweight.shape, torch.int32)
        layer.qzeros = random_bits(layer.qzeros.shape, torch.int32)
        layer.scales = torch.rand(layer.scales.shape) * weight.std() * 4 / 2**bits
        layer.g_idx = layer.g_idx[torch.randperm(columns)] if shuffled else layer.g_idx
        return layer.state_dict(), layer(torch.eye(columns)).T

    return pack


def compressed_groups(preset, compressor, size, shuffled=False, **changes):
    """Scales for every `size` columns, or for whole rows."""

    def pack(weight):
        library = pytest.importorskip("compressed_tensors.quantization")
        from compressed_tensors import compressors
        from compressed_tensors.quantization.utils import calculate_qparams

        scheme = library.preset_name_to_scheme(preset, ["Linear"])
        grouped = {"strategy": "group", "group_size": size} if size else {}
        scheme.weights = scheme.weights.model_copy(update=grouped | changes)
        groups = weight.unflatten(1, (-1, size or weight.shape[1]))
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
        state = {"weight": weight, "weight_scale": scale}
        if not scheme.weights.symmetric:
            state["weight_zero_point"] = zero
        if shuffled:
            state["weight_g_idx"] = (torch.randperm(weight.shape[1]) // size).int()
        kind = getattr(compressors, compressor)
        stored = kind.compress(state, scheme)
        return stored, kind.decompress(stored, scheme)["weight"].float()

    return pack


def modelopt_fp8(**how):
    def pack(weight):
        qtensor = pytest.importorskip("modelopt.torch.quantization.qtensor")
        packed, scale = qtensor.FP8QTensor.quantize(weight, **how)
        unpacked = packed.dequantize(scale=scale, block_sizes=how.get("block_sizes"))
        stored = scale[:, None, :, None] if "block_sizes" in how else scale.squeeze()
        return {"weight": packed._quantized_data, "weight_scale": stored}, unpacked

    return pack


def modelopt_nvfp4(weight):
    qtensor = pytest.importorskip("modelopt.torch.quantization.qtensor")
    packed, scale, scale_2 = qtensor.NVFP4QTensor.quantize(weight, 16)
    unpacked = packed.dequantize(scale=scale, double_scale=scale_2, block_sizes={-1: 16})
    stored = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": scale_2}
    return stored, unpacked


def compressed_tensors(preset, block):
    def pack(weight):
        library = pytest.importorskip("compressed_tensors.quantization")
        from compressed_tensors.compressors import (
            FloatQuantizationCompressor,
            NVFP4PackedCompressor,
        )
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        scheme = library.preset_name_to_scheme(preset, ["Linear"])
        rows, columns = (side or whole for side, whole in zip(block, weight.shape, strict=True))
        peak = torch.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]
        fp4 = preset == "NVFP4A16"
        overall = generate_gparam(weight.min(), weight.max()) if fp4 else None
        scale, _ = calculate_qparams(-peak, peak, scheme.weights, overall)
        state = {"weight": weight, "weight_scale": scale if any(block) else scale[0]}
        if fp4:
            stored = NVFP4PackedCompressor.compress(
                state | {"weight_global_scale": overall}, scheme
            )
            values = unpack_fp4_from_uint8(stored["weight_packed"], *weight.shape, torch.float32)
        else:
            stored = FloatQuantizationCompressor.compress(state, scheme)
            values = stored["weight"]
        scale = stored["weight_scale"].float()
        return stored, library.dequantize(values, scale, args=scheme.weights, global_scale=overall)

    return pack


MODELOPT = {"quant_method": "modelopt"}
FLOAT = {"quant_method": "compressed-tensors", "format": "float-quantized"}
PACKED = FLOAT | {"format": "pack-quantized"}
INTEGERS = FLOAT | {"format": "int-quantized"}
DEEPSEEK = {"quant_method": "fp8", "scale_fmt": "ue8m0"}
FORMATS = {
    "block-fp8": (block_fp8, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 64]}),
    "modelopt-fp8": (modelopt_fp8(), MODELOPT | {"quant_algo": "FP8"}),
    "modelopt-fp8-channel": (
        modelopt_fp8(axis=0),
        MODELOPT | {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
    ),
    "modelopt-fp8-block": (
        modelopt_fp8(block_sizes={-1: 128, -2: 128}),
        MODELOPT | {"quant_algo": "FP8_PB_WO"},
    ),
    "modelopt-nvfp4": (modelopt_nvfp4, MODELOPT | {"quant_algo": "NVFP4"}),
    "compressed-fp8": (compressed_tensors("FP8", (None, None)), FLOAT),
    "compressed-fp8-channel": (compressed_tensors("FP8_DYNAMIC", (1, None)), FLOAT),
    "compressed-fp8-block": (compressed_tensors("FP8_BLOCK", (128, 128)), FLOAT),
    "compressed-nvfp4": (
        compressed_tensors("NVFP4A16", (1, 16)),
        FLOAT | {"format": "nvfp4-pack-quantized"},
    ),
    "compressed-mxfp4": (
        compressed_groups("MXFP4A16", "MXFP4PackedCompressor", 32),
        FLOAT | {"format": "mxfp4-pack-quantized"},
    ),
    "compressed-int4": (compressed_groups("W4A16", "PackedQuantizationCompressor", 32), PACKED),
    "compressed-int4-zeros": (
        compressed_groups("W4A16_ASYM", "PackedQuantizationCompressor", 32),
        PACKED,
    ),
    "compressed-int4-shuffled": (
        compressed_groups("W4A16", "PackedQuantizationCompressor", 32, shuffled=True),
        PACKED,
    ),
    "compressed-packed-int8": (
        compressed_groups("W8A16", "PackedQuantizationCompressor", 64, symmetric=False),
        PACKED,
    ),
    "compressed-int8": (compressed_groups("W8A8", "IntQuantizationCompressor", None), INTEGERS),
    "compressed-int8-zeros": (
        compressed_groups("W8A8", "IntQuantizationCompressor", None, symmetric=False),
        INTEGERS,
    ),
    "awq": (awq, {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": 32}),
    "gptq-int4": (gptq(4, shuffled=False), {"quant_method": "gptq", "bits": 4}),
    "gptq-int4-shuffled": (gptq(4, shuffled=True), {"quant_method": "gptq", "desc_act": True}),
    "gptq-int8": (gptq(8, shuffled=False), {"quant_method": "gptq", "bits": 8}),
    "mxfp8": (
        fp8_with_exponents("weight_scale_inv", (1, 32), torch.uint8),
        {"quant_method": "mxfp8"},
    ),
    "deepseek-fp8": (fp8_with_exponents("scale", (32, 32), torch.float8_e8m0fnu), DEEPSEEK),
    "deepseek-fp4": (deepseek_fp4, DEEPSEEK),
}
MODELS = {
    "dense": ("qwen3", {}),
    "experts": ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 64}),
    # These take fused projections apart.
    "phi3": variations.CASES["phi3"],
    "qwen3-next": variations.CASES["qwen3-next"],
    "latent": variations.CASES["deepseek-v3"],
}
PAIRS = [(name, "dense") for name in FORMATS] + [
    ("block-fp8", "experts"),
    ("modelopt-nvfp4", "experts"),
    ("gptq-int4", "experts"),
    ("awq", "phi3"),
    ("compressed-fp8-block", "qwen3-next"),
    ("compressed-int4", "latent"),
]


def assert_unpacks(plumbline, original, is_packed, pack, quantization_config):
    """`pack` takes a name and a tensor, and gives the tensors to store and what they stand for."""
    weights = read_weights(original)
    stored = dict(weights)
    for name in filter(is_packed, list(weights)):
        parts, weights[name] = pack(name, stored.pop(name))
        stored |= parts
    assert stored.keys() != weights.keys()
    unpacked = write_like(original, original.with_name("unpacked"), weights)
    packed = write_like(
        original, original.with_name("packed"), stored, quantization_config=quantization_config
    )
    assert_matches(plumbline, packed, variations.SHAPES, oracle=unpacked)
    return packed, unpacked


@pytest.mark.parametrize(("name", "model"), PAIRS)
def test_packed_weights(plumbline, tmp_path, name, model, capfd):
    (pack, quantization_config), (model_type, settings) = FORMATS[name], MODELS[model]
    original = tmp_path / "original"
    save_random(
        original, model_type, "float32", variations.IDS | settings | {"intermediate_size": 320}
    )

    def pack_named(key, weight):
        parts, unpacked = pack(weight)
        return {key.removesuffix("weight") + part: value for part, value in parts.items()}, unpacked

    def is_packed(key):
        return key.endswith(("_proj.weight", "qkvz.weight"))

    packed, unpacked = assert_unpacks(
        plumbline, original, is_packed, pack_named, quantization_config
    )
    assert "WARN" not in capfd.readouterr().err
    # An expert with few tokens adds up packed weights in another order, so only dense is bit-exact.
    if model == "dense":
        rows = [{"token_ids": [1], "answer_ids": list(range(64))}]
        assert score(plumbline, packed, rows) == score(plumbline, unpacked, rows)


def is_fused(name):
    return name.endswith(("experts.gate_up_proj", "experts.down_proj"))


def test_mxfp4_experts_of_gpt_oss(plumbline, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def pack(name, weight):
        experts, inputs, outputs = weight.shape
        blocks = random_bits((experts, outputs, inputs // 32, 16), torch.uint8)
        scales = exponents(blocks.shape[:-1], weight.std() / 6)
        unpacked = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, unpacked

    original = variations.save(tmp_path / "original", "gpt-oss", "float32")
    assert_unpacks(plumbline, original, is_fused, pack, {"quant_method": "mxfp4"})


@pytest.mark.parametrize("inputs_first", [False, True])
def test_fused_fp8_experts(plumbline, tmp_path, inputs_first):
    def pack(name, weight):
        parts, unpacked = block_fp8(weight.mT if inputs_first else weight)
        stored = {name: parts["weight"], f"{name}_scale_inv": parts["weight_scale_inv"]}
        return stored, unpacked.mT if inputs_first else unpacked

    original = tmp_path / "original"
    model_type, settings = MODELS["experts"]
    save_random(original, model_type, "float32", settings, save_original_format=False)
    assert_unpacks(plumbline, original, is_fused, pack, {"quant_method": "fp8"})
