"""FP8 and NVFP4 checkpoints, against the weights that their makers' own libraries unpack.

Each matrix is packed and unpacked by its format's library. The packed checkpoint must then score
exactly as the unpacked one does, and as transformers does on that one.
"""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from test_score_families import EXPERTS, assert_matches, save_random, score


def block_fp8(weight):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    blocks = weight.unflatten(1, (-1, 64)).unflatten(0, (-1, 32))
    scale = blocks.abs().amax((1, 3)) / 448
    packed = (blocks / scale[:, None, :, None]).reshape(weight.shape).to(torch.float8_e4m3fn)
    unpacked = Fp8Dequantize(None)._dequantize_one(packed, scale, torch.float32)
    return {"weight": packed, "weight_scale_inv": scale}, unpacked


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
}
MODELS = {
    "dense": ("qwen3", {}),
    "experts": ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 64}),
}


@pytest.mark.parametrize(
    ("name", "model"),
    [(name, "dense") for name in FORMATS]
    + [("block-fp8", "experts"), ("modelopt-nvfp4", "experts")],
)
def test_packed_weights(plumbline, tmp_path, name, model):
    pack, quantization_config = FORMATS[name]
    model_type, settings = MODELS[model]
    original, packed, unpacked = (tmp_path / part for part in ["original", "packed", "unpacked"])
    save_random(original, model_type, "float32", settings | {"intermediate_size": 320})

    weights = {
        k: v for shard in original.glob("*.safetensors") for k, v in load_file(shard).items()
    }
    stored = dict(weights)
    for key in [key for key in weights if key.endswith("_proj.weight")]:
        parts, weights[key] = pack(stored.pop(key))
        stored |= {key.removesuffix("weight") + part: value for part, value in parts.items()}
    for folder, tensors in [(packed, stored), (unpacked, weights)]:
        folder.mkdir()
        shutil.copy(original / "config.json", folder)
        save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
    config = json.loads((original / "config.json").read_text())
    (packed / "config.json").write_text(
        json.dumps(config | {"quantization_config": quantization_config})
    )

    assert_matches(plumbline, packed, oracle=unpacked)
    # An expert with few tokens adds up packed weights in another order, so only dense is bit-exact.
    if model == "dense":
        rows = [{"token_ids": [1], "answer_ids": list(range(64))}]
        assert score(plumbline, packed, rows) == score(plumbline, unpacked, rows)
