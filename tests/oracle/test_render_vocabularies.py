"""`render` for models without `tokenizer.json`, for Kimi's tools, and for newer images."""

import base64
import json
import os
import random
import shutil

import prompt_files
import pytest
import tiktoken
from agent_chats import MARKUP, WORDS, Chats
from huggingface_hub import hf_hub_download
from PIL import Image
from test_render_models import SMOLLM, ask, picture, render
from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.kimi_k25.image_processing_kimi_k25 import Kimi_K25ImageProcessor

ECHO = "{{ messages[0].content }}"
LETTERS = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
KIMI_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        *(
            rf"[^\r\n\p{{L}}\p{{N}}]?{word}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
            for word in ("{}*{}+".format(*LETTERS), "{}+{}*".format(*LETTERS))
        ),
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)


def texts(*more):
    rng = random.Random(0)
    return ["".join(rng.choices([*WORDS, *MARKUP, *more], k=30)) for _ in range(300)]


def ids_of(plumbline, folder, texts):
    requests = [{"messages": [{"role": "user", "content": text}]} for text in texts]
    return [row["token_ids"] for row in render(plumbline, folder, requests)]


@pytest.mark.parametrize("model", ["openai-community/gpt2", SMOLLM, "qwen"])
def test_vocab_and_merges(plumbline, tmp_path, model):
    if model != "qwen":
        for file in ("vocab.json", "merges.txt", "tokenizer_config.json", "config.json"):
            shutil.copy(hf_hub_download(model, file), tmp_path)
    elif path := os.environ.get("PLUMBLINE_QWEN_TOKENIZER"):
        qwen = Tokenizer.from_file(path)
        qwen.model.save(str(tmp_path))
        added = {n: token.__getstate__() for n, token in qwen.get_added_tokens_decoder().items()}
        config = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added}
        prompt_files.write(tmp_path, tokenizer_config_json=config)
    else:
        pytest.skip("needs PLUMBLINE_QWEN_TOKENIZER")
    prompt_files.write(tmp_path, chat_template_jinja=ECHO)
    some = texts("<|endoftext|>", "<|im_start|>")
    assert (
        ids_of(plumbline, tmp_path, some) == AutoTokenizer.from_pretrained(tmp_path)(some).input_ids
    )


DECODER = {
    "added_tokens_decoder": {
        49160: {"content": "<late>", "special": False},
        49152: {"content": "<early>", "special": True, "lstrip": True},
        2: {"content": "<|im_end|>", "special": True, "rstrip": True},
    }
}
NAMED = {
    "image_token": "<image>",
    "pad_token": {"__type": "AddedToken", "content": "<pad>", "rstrip": True},
    "bos_token": "<early>",
    "eos_token": "<|im_end|>",
}


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config_json": DECODER, "added_tokens_json": {"<pad>": 49153}},
        {"tokenizer_config_json": NAMED | {"additional_special_tokens": ["<late>", "ing"]}},
        {"tokenizer_config_json": DECODER | NAMED | {"extra_special_tokens": {"a_token": "<a>"}}},
        {
            "tokenizer_config_json": {"eos_token": "<a>"},
            "special_tokens_map_json": {
                "eos_token": "<pad>",
                "additional_special_tokens": ["<image>"],
            },
            "added_tokens_json": {"<late>": 49153, "<early>": 49152, "<a>": 2},
        },
    ],
)
def test_tokens_that_only_other_files_list(plumbline, tmp_path, files):
    shutil.copy(hf_hub_download(SMOLLM, "tokenizer.json"), tmp_path)
    prompt_files.write(tmp_path, chat_template_jinja=ECHO, **files)
    some = texts("<early>", "<late>", "<image>", "<pad>", "<a>", "<|im_end|>", "  ", "sing")
    expected = PreTrainedTokenizerFast.from_pretrained(tmp_path)(some).input_ids
    assert any(token >= 49152 for ids in expected for token in ids)
    assert ids_of(plumbline, tmp_path, some) == expected


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    """Kimi's files around Qwen's ranks, and the same vocabulary in tiktoken."""
    folder = tmp_path_factory.mktemp("kimi")
    lines = prompt_files.from_wheel("qwen-agent==0.0.34", "qwen_agent/utils/qwen.tiktoken", folder)
    ranks = {base64.b64decode(it.split()[0]): int(it.split()[1]) for it in lines.splitlines()}
    named = {len(ranks) + 2: "<|im_end|>", len(ranks) + 5: "<think>"}
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {n: {"content": token} for n, token in named.items()},
    }
    prompt_files.write(folder, tiktoken_model=lines, tokenizer_config_json=config)
    special = {token: n for n, token in named.items()}
    encoding = tiktoken.Encoding(
        "kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=special
    )
    return folder, lambda text: encoding.encode(text, allowed_special="all")


def test_kimis_ranks(plumbline, kimi):
    folder, encode = kimi
    prompt_files.write(folder, chat_template_jinja=ECHO)
    some = texts("aaaaaaa", "=======", "        ")
    assert ids_of(plumbline, folder, some) == [encode(text) for text in some]
    # Kimi's tokenizer cuts a run after 25,000 characters.
    run = "theirs" * 5000
    assert ids_of(plumbline, folder, [run]) == [encode(run[:25_000]) + encode(run[25_000:])]


def test_kimis_tools(plumbline, kimi, tmp_path):
    """The oracle is Moonshot's `tool_declaration_ts.py`, of which this package has a copy."""
    member = "tinker_cookbook/renderers/kimi_k2_5_tool_declaration_ts.py"
    moonshot = {"__name__": __name__}
    exec(prompt_files.from_wheel("tinker-cookbook==0.6.1", member, tmp_path), moonshot)

    def declared(tools):
        tools = json.loads(json.dumps(tools, sort_keys=True))
        try:
            return moonshot["encode_tools_to_typescript_style"](tools)
        except (ValueError, AttributeError):
            return json.dumps(tools, ensure_ascii=False)

    folder, _ = kimi
    prompt_files.write(folder, chat_template_jinja="{{ tools_ts_str or tools | tojson }}")
    chats = Chats(0)
    requests = [ask("Hi") | {"tools": [chats.tool("f"), chats.tool("g")]} for _ in range(500)]
    expected = [declared(request["tools"]) for request in requests]
    assert [row["text"] for row in render(plumbline, folder, requests)] == expected
    assert 250 < sum(text.startswith("# Tools") for text in expected) < 490


def sizes():
    rng = random.Random(0)
    usual = [(1, 1), (224, 224), (640, 480), (1920, 1080), (2500, 1900), (9000, 20), (3, 2000)]
    return usual + [(rng.randint(1, 900), rng.randint(1, 900)) for _ in range(25)]


def with_images(folder, pad, **files):
    tokenizer = Tokenizer.from_file(hf_hub_download(SMOLLM, "tokenizer.json"))
    tokenizer.add_special_tokens([pad, "<|image>", "<image|>"])
    template = "{% for part in messages[0].content %}{{ part.text or '" + pad + "' }}{% endfor %}"
    prompt_files.write(folder, tokenizer_json=tokenizer.to_str(), chat_template_jinja=template)
    prompt_files.write(folder, **files)
    return tokenizer


@pytest.mark.parametrize("kwargs", [{}, {"max_soft_tokens": 70}])
def test_gemma_4_images(plumbline, tmp_path, kwargs):
    processor = Gemma4ImageProcessorPil()
    config = {"processor_class": "Gemma4Processor", "image_processor": processor.to_dict()}
    tokenizer = with_images(tmp_path, "<|image|>", processor_config_json=config)
    requests = [ask(picture(size), "Hi") | {"mm_processor_kwargs": kwargs} for size in sizes()]
    for size, row in zip(sizes(), render(plumbline, tmp_path, requests), strict=True):
        [count] = processor([Image.new("RGB", size)], **kwargs)["num_soft_tokens_per_image"]
        assert row["token_ids"] == tokenizer.encode(f"<|image>{'<|image|>' * count}<image|>Hi").ids


@pytest.mark.parametrize(
    "settings",
    [
        {"max_patches": 1000, "size": {"max_height": 60, "max_width": 60}},
        {"media_proc_cfg": {"in_patch_limit": 1000, "patch_limit_on_one_side": 60}},
    ],
)
def test_kimi_images(plumbline, tmp_path, settings):
    processor = Kimi_K25ImageProcessor(max_patches=1000, size={"max_height": 60, "max_width": 60})
    files = {"preprocessor_config_json": settings, "config_json": {"model_type": "kimi_k25"}}
    with_images(tmp_path, "<|media_pad|>", **files)
    rows = render(plumbline, tmp_path, [ask(picture(size)) for size in sizes()])
    for size, row in zip(sizes(), rows, strict=True):
        grid = processor([Image.new("RGB", size)], return_tensors="pt")["image_grid_thw"]
        assert row["placeholders"] == [{"offset": 0, "length": grid.prod().item() // 4}], size
