"""A real vLLM that loops is rescued, and caught by its logits."""

import pytest

from answers import ask, has_loop, tokens
from servers import MODEL, backend

pytestmark = pytest.mark.real

# Greedy decoding differs between CPUs and batches, so no one question is sure to loop.
QUESTIONS = [
    "What is DNA?",
    "Who was Albert Einstein?",
    "Explain photosynthesis in two sentences.",
]
OPEN_QUESTIONS = ["Write a poem about autumn.", "How do I bake bread?", "Tell me a story."]
MAX_TOKENS = 160

streamed_and_not = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


def rescued_answer(proxy, stream, max_tokens=MAX_TOKENS):
    """The first question whose answer was rescued from its loop, and that answer."""
    for question in QUESTIONS:
        answer = ask(proxy, question, stream=stream, max_tokens=max_tokens)
        print(question, answer.finish_reason, answer.rescued, answer.usage, repr(answer.text))
        if answer.rescued == "loop" and not answer.ended and not has_loop(answer.text):
            return question, answer
    pytest.fail("no answer was rescued from a loop")


def assert_usage_covers_the_whole_answer(answer, question, server, max_tokens=MAX_TOKENS):
    usage = answer.usage
    direct = ask(server, question, stream=False, max_tokens=1)
    assert usage.prompt_tokens == direct.usage.prompt_tokens
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    # The stop token has no text, and text may tokenize otherwise than it was generated.
    assert usage.completion_tokens == pytest.approx(len(tokens(answer.text)), rel=0.1, abs=5)
    assert usage.completion_tokens <= max_tokens


@streamed_and_not
def test_a_loop_is_finished_on_the_fallback_and_the_logits_name_the_culprit(
    serve, rope_vllm, llama, stream
):
    backends = backend("vllm", rope_vllm), backend("llama", llama, role="fallback")
    proxy = serve(*backends, sample=1)
    proxy.wait_for(lambda: proxy.status()["reference"] == "up")

    question, answer = rescued_answer(proxy, stream)

    assert answer.finish_reason in ("stop", "length")
    assert answer.parts[0].model == MODEL
    assert len(answer.text.split()) > 20
    assert_usage_covers_the_whole_answer(answer, question, llama)
    total = proxy.metrics().total
    assert total("plumbline_loops_total", backend="vllm") >= 1
    route = {"from": "vllm", "to": "llama", "method": "prefill" if stream else "restart"}
    assert total("plumbline_failovers_total", cause="loop", **route) >= 1
    assert total("plumbline_answers_total", backend="vllm", outcome="rescued") >= 1
    assert total("plumbline_discarded_tokens_total", backend="vllm") > 0

    def mismatches(name):
        checks = "plumbline_shadow_checks_total"
        return proxy.metrics().total(checks, backend=name, result="mismatch")

    # Both models are all but sure how "What is DNA?" begins, so that alone shows no difference.
    for question in OPEN_QUESTIONS:
        ask(proxy, question, stream=stream, max_tokens=4)
    proxy.wait_for(lambda: mismatches("vllm"))
    assert mismatches("llama") == 0


@streamed_and_not
def test_a_lone_backend_is_nudged_out_of_its_loop(serve, rope_vllm, stream):
    max_tokens = 200
    proxy = serve(backend("vllm", rope_vllm))

    question, answer = rescued_answer(proxy, stream, max_tokens)

    assert_usage_covers_the_whole_answer(answer, question, rope_vllm, max_tokens)
    assert proxy.metrics().total("plumbline_failovers_total", to="vllm", method="nudge") >= 1


@streamed_and_not
def test_a_healthy_answer_is_left_alone_and_its_logits_match(serve, llama, stream):
    proxy = serve(backend("llama", llama), sample=1)
    proxy.wait_for(lambda: proxy.status()["reference"] == "up")
    question = "What is the capital of France?"

    answer = ask(proxy, question, stream=stream, max_tokens=40)

    assert answer.text == ask(llama, question, stream=stream, max_tokens=40).text
    assert answer.rescued is None
    checks = "plumbline_shadow_checks_total"
    proxy.wait_for(lambda: proxy.metrics().total(checks))
    assert proxy.metrics().total(checks, result="match") == proxy.metrics().total(checks)
