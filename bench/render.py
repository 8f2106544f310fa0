"""Times `plumbline render` beside transformers' `apply_chat_template`, in CPU time, on Linux.

    cargo build --release && python bench/render.py [--model MODEL] [--template FILE]

Both get each request as JSON text, in turn, and must give the same ids. Plumbline's time includes
reading the request from a pipe and writing the text and the ids to another.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["TRANSFORMERS_VERBOSITY"] = "error"

from transformers import PreTrainedTokenizerFast

from servers import resident_peak_mib

Json = dict[str, Any]
ROOT = Path(__file__).resolve().parent.parent
# English with some code in it, on every machine that has Python.
WORDS = " ".join(topics.values()).split()
TEMPLATE = """\
{% if tools %}
<|im_start|>system
You may call these tools:
{% for tool in tools %}
{{ tool | tojson }}
{% endfor %}
<|im_end|>
{% endif %}
{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content | trim }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""


def prose(rng: random.Random, words: int) -> str:
    start = rng.randrange(len(WORDS) - words)
    # The number keeps any two texts from being equal, so none is in the cache by chance.
    return " ".join([str(rng.random())[2:8], *WORDS[start : start + words]])


def exchange(rng: random.Random, words: int) -> list[Json]:
    return [{"role": role, "content": prose(rng, words)} for role in ("assistant", "user")]


def cold_chats(rng: random.Random) -> Iterator[Json]:
    def tool(name: str) -> Json:
        fields = {key: {"type": "string", "description": prose(rng, 6)} for key in ("path", "text")}
        parameters = {"type": "object", "properties": fields, "required": ["path"]}
        function = {"name": name, "description": prose(rng, 15), "parameters": parameters}
        return {"type": "function", "function": function}

    for _ in range(300):
        messages = [*exchange(rng, 75), *exchange(rng, 75), *exchange(rng, 75)][1:]
        yield {"messages": messages, "tools": [tool(name) for name in ("read", "write", "find")]}


def next_turns(rng: random.Random) -> Iterator[Json]:
    messages = [message for _ in range(100) for message in exchange(rng, 320)][1:]
    for _ in range(16):
        yield {"messages": messages}
        messages = [*messages, *exchange(rng, 100)]


def compare(name: str, requests: Iterable[Json], render: Any, tokenizer: Any) -> None:
    def render_seconds() -> float:
        return int(Path(f"/proc/{render.pid}/schedstat").read_text().split()[0]) / 1e9

    samples = []
    for request in requests:
        line = json.dumps(request)
        before = render_seconds()
        print(line, file=render.stdin, flush=True)
        ours = json.loads(render.stdout.readline())

        started = time.process_time()
        body = json.loads(line)
        theirs = tokenizer.apply_chat_template(
            body["messages"], tools=body.get("tools"), add_generation_prompt=True, return_dict=False
        )
        their_seconds = time.process_time() - started
        if ours.get("token_ids") != theirs:
            raise SystemExit(f"{name}: the ids differ ({ours.get('error')})")
        samples.append((len(theirs), render_seconds() - before, their_seconds))
    # The first request compiles the template, or is the conversation's first sight.
    tokens, our_time, their_time = map(statistics.median, zip(*samples[1:], strict=True))
    print(
        f"{name}: {tokens:,.0f} tokens, plumbline {our_time * 1e3:.2f} ms, "
        f"transformers {their_time * 1e3:.2f} ms, {their_time / our_time:.1f}x"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--template", type=Path, help="default: ChatML with tools")
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/plumbline")
    args = parser.parse_args()
    before = resident_peak_mib(os.getpid())
    tokenizer = PreTrainedTokenizerFast.from_pretrained(args.model)
    theirs = resident_peak_mib(os.getpid()) - before
    tokenizer.chat_template = args.template.read_text("utf-8") if args.template else TEMPLATE
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as template:
        print(tokenizer.chat_template, end="", file=template, flush=True)
        command = [args.binary, "render", "--model", args.model, "--template", template.name]
        with subprocess.Popen(
            [*command, "--jsonl", "-"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as render:
            rng = random.Random(0)
            compare("cold chat with tools", cold_chats(rng), render, tokenizer)
            ours = resident_peak_mib(render.pid)
            print(
                f"peak memory: {ours:.0f} MiB for all of plumbline, {theirs:.0f} MiB more for "
                f"transformers' tokenizer, {theirs / ours:.1f}x"
            )
            compare("next turn of a long chat", next_turns(rng), render, tokenizer)


if __name__ == "__main__":
    main()
