"""Asks through the official OpenAI client, checks each answer's form, and judges its loops.

The rule for a loop shares nothing with the guard: a block of tokens that repeats exactly, at
least 3 times and over at least 48 tokens.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import openai
from tokenizers import Tokenizer

from servers import MODEL, REPLY_SECONDS, Server

LOOP_COPIES = 3
LOOP_TOKENS = 48


@dataclass
class Answer:
    text: str
    finish_reason: str
    # The cause that Plumbline gives, if it rescued the answer.
    rescued: str | None
    # Whether the guard cut it short.
    ended: bool
    usage: Any
    # The client's own objects: a stream's chunks, or the one completion.
    parts: list[Any]


@dataclass
class Repeat:
    """A stretch of tokens that is one block over and over."""

    period: int
    tokens: int
    is_tail: bool

    @property
    def copies(self) -> float:
        return self.tokens / self.period

    @property
    def is_loop(self) -> bool:
        return self.copies >= LOOP_COPIES and self.tokens >= LOOP_TOKENS


def client(server: Server) -> openai.OpenAI:
    """It never retries, which would hide a failure."""
    return openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key="none",
        max_retries=0,
        timeout=REPLY_SECONDS,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )


def ask(
    server: Server,
    content: Any,
    *,
    stream: bool,
    on_text: Callable[[str], None] = lambda text: None,
    **fields: Any,
) -> Answer:
    """A greedy answer to one user message. `on_text` sees a stream's text so far as it grows."""
    messages = [{"role": "user", "content": content}]
    request = {"model": MODEL, "messages": messages, "temperature": 0, **fields}
    with client(server) as api:
        if stream:
            usage = {"include_usage": True}
            chunks = api.chat.completions.create(**request, stream=True, stream_options=usage)
            return _assemble(chunks, on_text)
        response = api.chat.completions.with_raw_response.create(**request)
        whole = response.parse()
    (choice,) = whole.choices
    assert choice.message.role == "assistant" and choice.finish_reason, whole
    rescued = response.headers.get("x-plumbline-rescued")
    text = choice.message.content or ""
    return Answer(text, choice.finish_reason, rescued, _is_ended(choice), whole.usage, [whole])


def _assemble(stream: Iterator[Any], on_text: Callable[[str], None]) -> Answer:
    chunks, text = [], ""
    for chunk in stream:
        chunks.append(chunk)
        if chunk.choices and chunk.choices[0].delta.content:
            text += chunk.choices[0].delta.content
            on_text(text)
    *body, last = chunks
    assert last.usage and not last.choices, f"the last chunk is not the usage: {last}"
    assert len({(chunk.id, chunk.model) for chunk in chunks}) == 1, "the id or the model changed"
    choices = [choice for chunk in body for choice in chunk.choices]
    assert [choice.index for choice in choices] == [0] * len(body), "not one choice a chunk"
    assert choices[0].delta.role == "assistant", "the first chunk has no role"
    assert not any(choice.delta.role for choice in choices[1:]), "a second role"
    assert choices[-1].finish_reason, "no finish"
    assert not any(choice.finish_reason for choice in choices[:-1]), "a finish in mid-stream"
    rescued = getattr(body[-1], "plumbline", {}).get("rescued")
    finish = choices[-1]
    return Answer(text, finish.finish_reason, rescued, _is_ended(finish), last.usage, chunks)


def _is_ended(choice: Any) -> bool:
    return getattr(choice, "stop_reason", None) == "plumbline:loop"


@functools.cache
def _tokenizer() -> Tokenizer:
    return Tokenizer.from_pretrained(MODEL)


def tokens(text: str) -> list[int]:
    return list(_tokenizer().encode(text, add_special_tokens=False).ids)


def repeats(text: str) -> Iterator[Repeat]:
    """Each longest stretch in which every token equals the one a period before it."""
    ids = tokens(text)
    for period in range(1, len(ids)):
        run = 0
        for at in range(period, len(ids) + 1):
            if at < len(ids) and ids[at] == ids[at - period]:
                run += 1
            elif run:
                yield Repeat(period, period + run, is_tail=at == len(ids))
                run = 0


def has_loop(text: str) -> bool:
    """Anywhere in the text, also one that the answer has since left."""
    return any(repeat.is_loop for repeat in repeats(text))


def ends_in_loop(text: str) -> bool:
    return any(repeat.is_loop and repeat.is_tail for repeat in repeats(text))
