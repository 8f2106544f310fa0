"""Real vLLM with NaN logits answers 200, with empty tokens up to the limit."""

import pytest

import servers
from answers import ask
from servers import backend

pytestmark = [
    pytest.mark.real,
    pytest.mark.slow,
    pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"]),
]

QUESTION = "What is the capital of France?"
MAX_TOKENS = 300


@pytest.fixture(scope="module")
def vllm(test_data):
    with (
        servers.spoilt(test_data, "nan") as checkpoint,
        servers.real_server(test_data, "vllm", checkpoint, servers.FLOAT32) as server,
    ):
        yield server


def empty_chunks(answer):
    """Between a stream's role, and its finish and usage."""
    return sum(not chunk.choices[0].delta.content for chunk in answer.parts[1:-2])


def test_the_fault_is_real(vllm, stream):
    answer = ask(vllm, QUESTION, stream=stream, max_tokens=16)

    assert (answer.text, answer.finish_reason, answer.usage.completion_tokens) == ("", "length", 16)


def test_the_client_gets_the_healthy_answer_and_nothing_else(serve, vllm, llama, stream):
    proxy = serve(backend("vllm", vllm), backend("llama", llama, role="fallback"), sample=1)
    proxy.wait_for(lambda: proxy.status()["reference"] == "up")
    healthy = ask(llama, QUESTION, stream=stream, max_tokens=MAX_TOKENS)

    answer = ask(proxy, QUESTION, stream=stream, max_tokens=MAX_TOKENS)

    assert (answer.text, answer.finish_reason, answer.rescued) == (healthy.text, "stop", "loop")
    assert answer.usage.completion_tokens == healthy.usage.completion_tokens
    assert empty_chunks(answer) == 0
    checks = "plumbline_shadow_checks_total"
    proxy.wait_for(lambda: proxy.metrics().total(checks, backend="vllm", result="mismatch"))


def test_without_a_fallback_the_answer_is_ended_and_says_so(serve, vllm, stream):
    proxy = serve(backend("vllm", vllm))

    answer = ask(proxy, QUESTION, stream=stream, max_tokens=MAX_TOKENS)

    assert (answer.text, answer.finish_reason, answer.ended) == ("", "length", True)
    # With nowhere to move, a suspect stream goes through until the guard is certain.
    assert empty_chunks(answer) < MAX_TOKENS / 2
