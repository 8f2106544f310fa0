"""Images, from PNG to logprobs, against transformers' processors and models in fp32."""

import base64
import io
import json
import subprocess

import numpy
import pytest
import requests
import torch
from checkpoints import DEVICE, SMALL, assert_matches, assert_scores, randomized, score, top_error
from PIL import Image
from safetensors.torch import load_file, save_file
from test_score_families import EXPERTS, HYBRID, HYBRID_MOE
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoProcessor,
    Idefics3ImageProcessor,
    Qwen2VLImageProcessor,
    SmolVLMImageProcessor,
)

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE = 1000
# On a GPU, `exact` keeps 16 bits of each operand.
EMBEDDING_ERROR = 1e-4 if DEVICE == "cpu" else 5e-4
# torchvision 0.26, which GPU machines may have, quietly swaps Lanczos for bicubic.
RESAMPLE = {} if DEVICE == "cpu" else {"resample": Image.Resampling.BICUBIC}
QWEN_TOWER = {
    "depth": 3,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_heads": 3,
    "num_position_embeddings": 49,
    "out_hidden_size": SMALL["hidden_size"],
    "patch_size": 4,
}
MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [14, 10, 8]}}
DEEP_STACK = {"deepstack_visual_indexes": [0, 2]}
QWEN = {
    "qwen3_vl": (MROPE, DEEP_STACK),
    "qwen3_vl_moe": (MROPE | EXPERTS | {"mlp_only_layers": [1]}, DEEP_STACK),
    "qwen3_5": (HYBRID | {"head_dim": 256}, {}),
    "qwen3_5_moe": (HYBRID_MOE, {}),
}


def picture(width, height):
    """Smooth colours under noise, so that both the resizing and every single pixel matter."""
    random = numpy.random.default_rng(width)
    smooth = Image.fromarray(random.integers(0, 200, (3, 4, 3), numpy.uint8)).resize(
        (width, height)
    )
    return Image.fromarray(smooth + random.integers(0, 40, (height, width, 3), numpy.uint8))


def data_url(image):
    png = io.BytesIO()
    image.save(png, "PNG")
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def saved(folder, processor, model_type, **config):
    config = AutoConfig.for_model(model_type, image_token_id=IMAGE, **config)
    randomized(AutoModelForImageTextToText.from_config(config)).bfloat16().save_pretrained(folder)
    processor.save_pretrained(folder)
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def row_around(images, runs):
    """Random text around runs of image tokens, and an answer."""
    ids = torch.randint(IMAGE, [5]).tolist()
    for length in runs:
        ids += [IMAGE] * length + torch.randint(IMAGE, [3]).tolist()
    answer = torch.randint(IMAGE, [9]).tolist()
    return {"token_ids": ids, "answer_ids": answer, "images": [data_url(i) for i in images]}


def assert_row(plumbline, folder, model, row, **inputs):
    """Returns the embeddings that `score` wrote."""
    ids = torch.tensor([row["token_ids"] + row["answer_ids"]])
    if "image_grid_thw" in inputs:
        inputs["mm_token_type_ids"] = (ids == IMAGE).int()
    logits = model(ids, **inputs).logits[0, len(row["token_ids"]) - 1 :]
    path = folder / "embeddings.safetensors"
    assert_scores(score(plumbline, folder, [row], "--embeddings", path), [(row, logits)])
    return load_file(path)


def assert_embeddings(ours, expected):
    print(f"largest error in embeddings {(ours - expected).abs().max():.1e}")
    torch.testing.assert_close(ours, expected, atol=EMBEDDING_ERROR, rtol=0)


@pytest.mark.parametrize("model_type", QWEN)
@torch.inference_mode()
def test_qwen(plumbline, tmp_path, model_type):
    text, vision = QWEN[model_type]
    processor = Qwen2VLImageProcessor(
        patch_size=4, size={"shortest_edge": 64, "longest_edge": 9000}
    )
    model = saved(
        tmp_path, processor, model_type, text_config=SMALL | text, vision_config=QWEN_TOWER | vision
    )
    images = [picture(150, 70), picture(17, 41), picture(8, 8)]
    inputs = processor(images, return_tensors="pt")
    row = row_around(images, (inputs.image_grid_thw.prod(1) // 4).tolist())
    written = assert_row(plumbline, tmp_path, model, row, **inputs)

    features = model.model.get_image_features(**inputs)
    expected = {"": features.pooler_output[0]}
    for index, layer in enumerate(getattr(features, "deepstack_features", [])):
        layer = layer if torch.is_tensor(layer) else torch.cat(layer)
        expected[f".deepstack_{index}"] = layer[: len(expected[""])]
    assert len(written) == len(images) * len(expected)
    for suffix, values in expected.items():
        assert_embeddings(written[f"line_1.image_0{suffix}"], values)


@pytest.mark.parametrize(("width", "dtype"), [(72, "bfloat16"), (96, "float32")])
def test_experts_stored_with_their_inputs_first(plumbline, tmp_path, width, dtype):
    """As Qwen3-VL's are published. At a width of 96, `gate_up_proj` is square."""
    text = SMALL | MROPE | EXPERTS | {"moe_intermediate_size": width}
    config = AutoConfig.for_model(
        "qwen3_vl_moe", text_config=text, vision_config=QWEN_TOWER | DEEP_STACK
    )
    model = randomized(AutoModelForImageTextToText.from_config(config)).to(getattr(torch, dtype))
    usual, turned = tmp_path / "usual", tmp_path / "turned"
    model.save_pretrained(usual, save_original_format=False)
    config.save_pretrained(turned)
    weights = model.state_dict()
    weights |= {name: fused.mT.contiguous() for name, fused in weights.items() if "experts" in name}
    save_file(weights, turned / "model.safetensors")
    assert_matches(plumbline, turned, [(40, 60)], AutoModelForImageTextToText, oracle=usual)


@pytest.mark.parametrize(
    ("model_type", "processor", "tile", "patch", "scale"),
    [("idefics3", Idefics3ImageProcessor, 104, 4, 2), ("smolvlm", SmolVLMImageProcessor, 83, 3, 3)],
)
@torch.inference_mode()
def test_tiles(plumbline, tmp_path, model_type, processor, tile, patch, scale):
    """The grids of patches are those of the published models: 26 and 27 a side."""
    processor = processor(
        size={"longest_edge": 2 * tile}, max_image_size={"longest_edge": tile}, **RESAMPLE
    )
    vision = {
        "hidden_size": 72,
        "intermediate_size": 100,
        "num_attention_heads": 3,
        "num_hidden_layers": 2,
    }
    model = saved(
        tmp_path,
        processor,
        model_type,
        text_config=SMALL | {"model_type": "llama", "max_position_embeddings": 2048},
        vision_config=vision | {"image_size": tile, "patch_size": patch},
        scale_factor=scale,
        pad_token_id=0,
    )
    images = [picture(150, 70), picture(17, 41)]
    inputs = processor([images], return_tensors="pt")
    row = row_around(images, [(tile // patch // scale) ** 2] * inputs.pixel_values.shape[1])
    written = assert_row(plumbline, tmp_path, model, row, **inputs)
    expected = model.model.get_image_features(**inputs).pooler_output.flatten(0, 1)
    ours = torch.cat([written["line_1.image_0"], written["line_1.image_1"]])
    assert_embeddings(ours, expected)


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@pytest.mark.parametrize(
    ("vision", "warning"),
    [
        ({}, None),
        ({"num_heads": 2}, "head width 36"),
        ({"depth": 1, "intermediate_size": 100_000}, "within the GPU memory budget"),
    ],
)
@torch.inference_mode()
def test_the_cpu_takes_only_what_the_gpu_refuses(plumbline, tmp_path, capfd, vision, warning):
    processor = Qwen2VLImageProcessor(
        patch_size=4, size={"shortest_edge": 64, "longest_edge": 9000}
    )
    model = saved(
        tmp_path,
        processor,
        "qwen3_5",
        text_config=SMALL | HYBRID,
        vision_config=QWEN_TOWER | vision,
    )
    images = [picture(150, 70), picture(8, 8), picture(70, 150)]
    inputs = processor(images, return_tensors="pt")
    row = row_around(images, (inputs.image_grid_thw.prod(1) // 4).tolist())
    assert_row(plumbline, tmp_path, model, row, **inputs)
    warnings = [line for line in capfd.readouterr().err.splitlines() if "vision tower" in line]
    assert [warning in line for line in warnings] == ([True] if warning else [])


def test_images_must_match_their_tokens(plumbline, tmp_path):
    processor = Qwen2VLImageProcessor(
        patch_size=4, size={"shortest_edge": 64, "longest_edge": 9000}
    )
    saved(tmp_path, processor, "qwen3_5", text_config=SMALL | HYBRID, vision_config=QWEN_TOWER)
    four_tokens = [picture(16, 16)]
    rows = [row_around(four_tokens, runs) for runs in [[], [3], [5], [2, 2], [4, 4]]]
    rows += [row_around(2 * four_tokens, [4]), row_around([], [4])]
    rows += [row_around([], [4]) | {"images": ["data:image/png;base64,AAAA"]}]
    result = subprocess.run(
        [plumbline, "score", "--model", tmp_path, "-"],
        input="".join(json.dumps(row) + "\n" for row in [*rows, row_around(four_tokens, [4])]),
        stdout=subprocess.PIPE,
        text=True,
    )
    *refused, fine = map(json.loads, result.stdout.splitlines())
    assert result.returncode == 2 and len(refused) == len(rows) and "top" in fine
    assert all("image" in line["error"] for line in refused)


def test_the_server_refuses_an_image_that_backends_read_differently(plumbline, tmp_path):
    processor = Qwen2VLImageProcessor(
        patch_size=4, size={"shortest_edge": 64, "longest_edge": 9000}
    )
    saved(tmp_path, processor, "qwen3_5", text_config=SMALL | HYBRID, vision_config=QWEN_TOWER)
    command = [plumbline, "reference", "--model", tmp_path, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1] + "/plumbline/v1/score"
            opaque, clear = (
                requests.post(
                    url, json=row_around([Image.new("RGBA", (16, 16), (9, 9, 9, alpha))], [4])
                )
                for alpha in [255, 100]
            )
        finally:
            server.terminate()
    assert len(opaque.json()["answer"]) == 9
    assert clear.status_code == 400 and "transparency" in clear.text


@torch.inference_mode()
def test_smolvlm_from_a_chat_request(plumbline):
    """A wide image, which is four tiles and the overview."""
    image, question = picture(640, 150), {"type": "text", "text": "What colours do you see?"}
    inputs = AutoProcessor.from_pretrained(SMOLVLM).apply_chat_template(
        [{"role": "user", "content": [{"type": "image", "image": image}, question]}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    expected = model(**inputs, logits_to_keep=1).logits[0, -1].log_softmax(-1)
    part = {"type": "image_url", "image_url": {"url": data_url(image)}}
    [line] = score(
        plumbline, SMOLVLM, [{"messages": [{"role": "user", "content": [part, question]}]}]
    )
    print(f"largest error {top_error(line['top'], expected):.1e}")
    assert top_error(line["top"], expected) < 1e-2
