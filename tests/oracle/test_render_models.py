"""`render` beside transformers on real files: the cache, image formats, and Qwen's M-RoPE."""

import base64
import io
import json
import os
import random
import shutil
import subprocess
import sys

import pytest
import torch
from huggingface_hub import hf_hub_download, scan_cache_dir
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoImageProcessor, AutoProcessor, Qwen2VLConfig, Qwen2VLModel

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def render(plumbline, model, requests, *flags, **variables):
    output = subprocess.run(
        [plumbline, "render", "--model", model, *flags, "--jsonl", "-"],
        input="\n".join(map(json.dumps, requests)).encode(),
        env=os.environ | variables,
        capture_output=True,
        check=True,
    )
    return [json.loads(line) for line in output.stdout.splitlines()]


def picture(size, kind="PNG", **options):
    file = io.BytesIO()
    Image.new("RGB", size).save(file, kind, **options)
    url = f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def ask(*parts):
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"messages": [{"role": "user", "content": parts}]}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory, test_data):
    """Qwen's vocabulary, from the Qwen team's `qwen-agent` package."""
    folder = tmp_path_factory.mktemp("qwen")
    download = ["pip", "download", "--quiet", "--no-deps", "--dest", folder, "qwen-agent==0.0.34"]
    subprocess.run([sys.executable, "-m", *download], check=True)
    convert = [test_data / "bin/qwen-test-tokenizer", *folder.glob("*.whl"), "tokenizer.json"]
    subprocess.run([sys.executable, *convert], cwd=folder, check=True)
    return folder


def test_python_reads_the_cache_that_render_fills(plumbline, tmp_path):
    render(plumbline, SMOLLM, [ask("Hi")], HF_HUB_CACHE=str(tmp_path))
    path = hf_hub_download(SMOLLM, "tokenizer.json", cache_dir=tmp_path, local_files_only=True)
    assert Tokenizer.from_file(path).get_vocab_size() == 49152
    assert not scan_cache_dir(tmp_path).warnings


def test_render_reads_the_cache_that_python_fills(plumbline, tmp_path):
    for file in ("tokenizer.json", "tokenizer_config.json"):
        hf_hub_download(SMOLLM, file, cache_dir=tmp_path)
    [row] = render(plumbline, SMOLLM, [ask("Hi")], HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1")
    assert row["text"].endswith("Hi<|im_end|>\n<|im_start|>assistant\n")


def test_every_image_format_under_both_exif_conventions(plumbline):
    turned = Image.Exif()
    turned[0x0112] = 6
    parts = [picture((90, 20), kind, exif=turned) for kind in ("JPEG", "PNG", "WEBP")]
    parts += [picture((20, 90), "BMP"), picture((90, 30), "WEBP", lossless=True)]
    requests = [ask(part, "Which way is up?") for part in parts]
    rows = render(plumbline, SMOLVLM, requests)

    processor = AutoProcessor.from_pretrained(SMOLVLM)
    processor.image_processor = AutoImageProcessor.from_pretrained(SMOLVLM, backend="pil")
    for request, row in zip(requests, rows, strict=True):
        [upright] = processor.apply_chat_template(
            request["messages"], add_generation_prompt=True, tokenize=True
        )
        assert row.get("exif_alternative", row["token_ids"]) == upright
    assert ["exif_alternative" in row for row in rows] == [True, True, True, False, False]


def test_qwen_rows_of_the_corpus(plumbline, test_data, qwen):
    corpus = test_data / "corpus"
    for line in (corpus / "placeholders/qwen.jsonl").read_bytes().splitlines():
        case = json.loads(line)
        shutil.copy(
            corpus / f"placeholders/configs/{case['config']}/preprocessor_config.json", qwen
        )
        template = corpus / f"templates/{case['template']}.jinja"
        [row] = render(plumbline, qwen, [case["request"]], "--template", template, "--positions")
        assert (row["text"], row["grids"]) == (case["text"], case["grids"])
        assert row["token_ids"] == case["input_ids"]


def test_mrope_positions(plumbline, tmp_path):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    tokenizer.add_special_tokens(["<|image_pad|>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "preprocessor_config.json").write_text('{"processor_class": "Qwen2VLProcessor"}')
    (tmp_path / "chat_template.jinja").write_text(
        "{% for part in messages[0].content %}{{ part.text or '(<|image_pad|>)' }}{% endfor %}"
    )
    rng = random.Random(0)
    parts = [picture((rng.randint(20, 400), rng.randint(20, 400))) for _ in range(6)] + ["a", "bcd"]
    requests = [ask(*rng.sample(parts, 4)) for _ in range(10)]
    with torch.device("meta"):
        sizes = {"text_config": {"num_hidden_layers": 0}, "vision_config": {"depth": 0}}
        model = Qwen2VLModel(Qwen2VLConfig(**sizes))
    for row in render(plumbline, tmp_path, requests, "--positions"):
        ids = torch.tensor([row["token_ids"]])
        is_image = (ids == tokenizer.token_to_id("<|image_pad|>")).int()
        positions, _ = model.get_rope_index(
            ids, mm_token_type_ids=is_image, image_grid_thw=torch.tensor(row["grids"])
        )
        assert row["positions"] == positions[:, 0].T.tolist()
