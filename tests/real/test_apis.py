"""The official clients get coherent completions, responses and messages from real servers."""

import json
import re
import urllib.request
from dataclasses import dataclass

import anthropic
import pytest
from breaker import breaking

from answers import client, has_loop, tokens
from servers import MODEL, REPLY_SECONDS, backend, table

pytestmark = pytest.mark.real

# Even with a wrong RoPE base, the model has no doubt how this answer goes on.
CAPITAL = "What is the capital of France?"
SENTENCE = "The capital of France is Paris."
# Greedy decoding differs between CPUs and batches, so no one question is sure to loop.
QUESTIONS = ["What is DNA?", "Who was Albert Einstein?", "Explain photosynthesis in two sentences."]


@dataclass
class Answer:
    text: str
    is_cut_short: bool
    usage: tuple[int, int]
    rescued: str | None


def templated(question):
    system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
    turns = f"system\n{system}<|im_end|>\n", f"user\n{question}<|im_end|>\n", "assistant\n"
    return "".join(f"<|im_start|>{turn}" for turn in turns)


def rescue_of(*parts):
    return next((part.plumbline["rescued"] for part in parts if hasattr(part, "plumbline")), None)


def completion(server, question, max_tokens, stream):
    ask = client(server).completions.with_raw_response.create
    fields = {"model": MODEL, "prompt": templated(question), "max_tokens": max_tokens}
    if stream:
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
    raw = ask(temperature=0, **fields)
    parts = list(raw.parse()) if stream else [raw.parse()]
    assert len({part.id for part in parts}) == 1
    choices = [choice for part in parts for choice in part.choices]
    (finish,) = (choice.finish_reason for choice in choices if choice.finish_reason)
    usage = parts[-1].usage.prompt_tokens, parts[-1].usage.completion_tokens
    rescued = rescue_of(*parts) or raw.headers.get("x-plumbline-rescued")
    return Answer("".join(choice.text for choice in choices), finish == "length", usage, rescued)


def response(server, question, max_tokens, stream):
    responses = client(server).responses
    fields = {"model": MODEL, "input": question, "max_output_tokens": max_tokens, "temperature": 0}
    if stream:
        with responses.stream(**fields) as events:
            seen = list(events)
        final = seen[-1].response
        assert [event.sequence_number for event in seen] == list(range(len(seen)))
        deltas = [event.delta for event in seen if event.type == "response.output_text.delta"]
        done = [event.text for event in seen if event.type == "response.output_text.done"]
        assert ["".join(deltas)] == done == [final.output_text]
        rescued = rescue_of(final)
    else:
        raw = responses.with_raw_response.create(**fields)
        final, rescued = raw.parse(), raw.headers.get("x-plumbline-rescued")
    usage = final.usage.input_tokens, final.usage.output_tokens
    return Answer(final.output_text, final.status == "incomplete", usage, rescued)


def messages_of(server):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    settings = {"api_key": "none", "max_retries": 0, "timeout": REPLY_SECONDS, "http_client": http}
    return anthropic.Anthropic(base_url=server.url, **settings).messages


def message(server, question, max_tokens, stream):
    turns = [{"role": "user", "content": question}]
    fields = {"model": MODEL, "messages": turns, "max_tokens": max_tokens}
    fields["extra_body"] = {"temperature": 0}
    if stream:
        with messages_of(server).stream(**fields) as events:
            rescued = rescue_of(*list(events))
            final = events.get_final_message()
    else:
        raw = messages_of(server).with_raw_response.create(**fields)
        final, rescued = raw.parse(), raw.headers.get("x-plumbline-rescued")
    (block,) = final.content
    assert final.stop_reason in ("end_turn", "max_tokens")
    prompt_tokens = final.usage.input_tokens + (final.usage.cache_read_input_tokens or 0)
    usage = prompt_tokens, final.usage.output_tokens
    return Answer(block.text, final.stop_reason == "max_tokens", usage, rescued)


every_api = pytest.mark.parametrize("ask", [completion, response, message])


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("completions", {"prompt": [templated(CAPITAL)] * 2, "max_tokens": 3, "echo": True}),
        ("responses", {"input": CAPITAL, "max_output_tokens": 3}),
        ("messages", {"messages": [{"role": "user", "content": CAPITAL}], "max_tokens": 3}),
    ],
)
def test_a_healthy_answer_has_the_servers_own_bytes(serve, rope_vllm, route, fields):
    proxy = serve(backend("vllm", rope_vllm))

    def events(server, stream):
        body = json.dumps({"model": MODEL, "temperature": 0, "stream": stream, **fields}).encode()
        headers = {"content-type": "application/json"}
        request = urllib.request.Request(f"{server.url}/v1/{route}", body, headers)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=REPLY_SECONDS) as reply:
            text = reply.read().decode()
        # Ids and times differ between any two responses, and choices may overtake each other.
        return sorted(re.sub(r'[0-9a-f]{16}|"created(_at)?":\d+', "", text).split("\n\n"))

    for stream in (True, False):
        assert events(proxy, stream) == events(rope_vllm, stream)
    assert proxy.metrics().total("plumbline_requests_total", route=route) == 2
    proxy.wait_for(
        lambda: proxy.metrics().total("plumbline_answers_total", outcome="complete") == 2
    )


@every_api
@pytest.mark.parametrize(("target", "model"), [("rope_vllm", MODEL), ("llama", None)])
def test_a_cut_stream_is_finished_on_the_fallback(request, serve, stack, ask, target, model):
    origin, target = request.getfixturevalue("rope_vllm"), request.getfixturevalue(target)
    url = stack.enter_context(breaking(origin, "The capital of"))
    first = table("[backends]", name="origin", url=url)
    proxy = serve(first, backend("target", target, role="fallback"), model=model)
    max_tokens = len(tokens(SENTENCE))

    answer = ask(proxy, CAPITAL, max_tokens, stream=True)

    usage = ask(origin, CAPITAL, 1, stream=False).usage[0], max_tokens
    assert answer == Answer(SENTENCE, is_cut_short=True, usage=usage, rescued="cut")
    method = "ids" if model and ask is not completion else "prefill"
    assert proxy.metrics().total("plumbline_failovers_total", to="target", method=method) == 1


@every_api
def test_a_cut_that_nobody_can_finish_raises_in_the_client(serve, stack, rope_vllm, ask):
    url = stack.enter_context(breaking(rope_vllm, "The capital of"))
    proxy = serve(table("[backends]", name="origin", url=url), model=None)

    with pytest.raises(Exception, match="the backend broke off") as raised:
        ask(proxy, CAPITAL, 20, stream=True)

    assert type(raised.value).__name__ in ("APIError", "APIStatusError")


@every_api
@pytest.mark.parametrize("stream", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_real_loop_is_finished_on_the_fallback(serve, rope_vllm, llama, ask, stream):
    backends = backend("vllm", rope_vllm), backend("llama", llama, role="fallback")
    # A busy CPU writes a few tokens a second, and a repeat would outlast the usual hold.
    proxy = serve(*backends)
    max_tokens = 160

    for question in QUESTIONS:
        answer = ask(proxy, question, max_tokens, stream)
        print(question, answer)
        if answer.rescued == "loop" and not has_loop(answer.text):
            break
    else:
        pytest.fail("no answer was rescued from a loop")

    assert answer.usage[0] == ask(rope_vllm, question, 1, stream=False).usage[0]
    # The stop token has no text, and text may tokenize otherwise than it was generated.
    assert answer.usage[1] == pytest.approx(len(tokens(answer.text)), rel=0.1, abs=5)
    assert answer.usage[1] <= max_tokens


def test_the_shadow_scores_every_api(serve, llama):
    proxy = serve(backend("llama", llama), sample=1)
    proxy.wait_for(lambda: proxy.status()["reference"] == "up")

    def checks(**labels):
        return proxy.metrics().total("plumbline_shadow_checks_total", **labels)

    for count, ask in enumerate([completion, response, message], start=1):
        # OpenAI's client can't accumulate llama-server's own response events, which lack indexes.
        assert ask(proxy, CAPITAL, 7, stream=ask is not response).text == SENTENCE
        proxy.wait_for(lambda count=count: checks(check="answer", result="match") == count)

    parts = [{"type": "text", "text": text} for text in CAPITAL.partition("capital")]
    turns = [{"role": "user", "content": parts}]
    messages_of(proxy).create(model=MODEL, messages=turns, max_tokens=3)
    proxy.wait_for(lambda: checks(check="answer", result="match") == 4)
    # The first token of the plain completion.
    assert proxy.metrics().total("plumbline_shadow_skipped_total", reason="other_api") == 1
    assert checks(result="mismatch") == 0


def test_a_turn_with_a_thought_and_tools_gets_both_shadow_checks(serve, llama):
    proxy = serve(backend("llama", llama), sample=1)
    proxy.wait_for(lambda: proxy.status()["reference"] == "up")
    thought = {"type": "thinking", "thinking": "A greeting.", "signature": ""}
    turns = [
        {"role": "user", "content": "Hello."},
        {"role": "assistant", "content": [thought, {"type": "text", "text": "Hello!"}]},
        {"role": "user", "content": CAPITAL},
    ]
    tools = [{"name": "atlas", "description": "Finds a place.", "input_schema": {"type": "object"}}]

    messages_of(proxy).create(
        model=MODEL, messages=turns, tools=tools, max_tokens=5, extra_body={"temperature": 0}
    )

    def count(metric, **labels):
        return proxy.metrics().total(f"plumbline_shadow_{metric}_total", **labels)

    proxy.wait_for(lambda: count("checks") >= 2 or count("skipped"))
    assert count("checks", result="match") == 2
