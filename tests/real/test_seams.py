"""Real servers take up an answer that another has broken off."""

import pytest
from breaker import breaking

import servers
from answers import ask, tokens
from servers import MODEL, backend, table

pytestmark = pytest.mark.real

# Even with a wrong RoPE base, the model has no doubt how this answer goes on.
CAPITAL = "What is the capital of France?"
BEGINNING = "The capital of"
SENTENCE = "The capital of France is Paris."


@pytest.fixture(
    params=[("rope_vllm", "ids"), ("rope_vllm", "prefill"), ("llama", "prefill")], ids="-".join
)
def rescuer(request, serve):
    """Starts a proxy from the origin's URL, with a fallback that continues in one given way."""
    fixture, method = request.param
    target = backend("target", request.getfixturevalue(fixture), role="fallback")

    def start(url):
        origin = table("[backends]", name="origin", url=url)
        # Ids need the model. Loops are let through, so that the cut alone moves the answer.
        model = MODEL if method == "ids" else None
        proxy = serve(table("guard", on_loop="off"), origin, target, model=model)

        def takeovers():
            labels = {"from": "origin", "to": "target", "cause": "cut", "method": method}
            return proxy.metrics().total("plumbline_failovers_total", **labels)

        return proxy, takeovers

    return start


def test_an_answer_outlives_its_server(rescuer, plumbline, stack):
    origin = stack.enter_context(servers.reference(plumbline, MODEL, "--threads=1"))
    proxy, takeovers = rescuer(origin.url)
    question, max_tokens = "Write a long story about a lighthouse keeper.", 120
    prompt_tokens = ask(origin, question, stream=False, max_tokens=1).usage.prompt_tokens

    def crash(text):
        if origin.process.returncode is None:
            origin.kill()

    answer = ask(proxy, question, stream=True, max_tokens=max_tokens, on_text=crash)

    assert (answer.rescued, takeovers()) == ("cut", 1)
    assert answer.usage.prompt_tokens == prompt_tokens
    assert answer.usage.completion_tokens == pytest.approx(len(tokens(answer.text)), rel=0.1, abs=5)
    assert answer.usage.completion_tokens <= max_tokens


def test_the_seam_does_not_show(rescuer, llama, stack):
    proxy, takeovers = rescuer(stack.enter_context(breaking(llama, BEGINNING)))

    answer = ask(proxy, CAPITAL, stream=True, max_tokens=20)

    assert answer.text.startswith(SENTENCE.rstrip("."))
    assert (answer.rescued, takeovers()) == ("cut", 1)


def test_max_tokens_and_usage_cover_both_parts(rescuer, llama, stack):
    proxy, takeovers = rescuer(stack.enter_context(breaking(llama, BEGINNING)))
    direct = ask(llama, CAPITAL, stream=True, max_tokens=5)

    answer = ask(proxy, CAPITAL, stream=True, max_tokens=5)

    assert (answer.text, answer.finish_reason) == ("The capital of France is", "length")
    assert answer.usage.completion_tokens == 5
    assert answer.usage.prompt_tokens == direct.usage.prompt_tokens
    assert takeovers() == 1


def test_a_stop_string_after_the_seam_ends_the_answer(rescuer, llama, stack):
    proxy, takeovers = rescuer(stack.enter_context(breaking(llama, BEGINNING)))

    answer = ask(proxy, CAPITAL, stream=True, max_tokens=20, stop=[" is Par"])

    assert (answer.text, answer.finish_reason) == ("The capital of France", "stop")
    assert takeovers() == 1


def test_a_stop_string_across_the_seam_ends_the_answer(rescuer, llama, stack):
    # The origin doesn't know the string, so the client has half of it, and the target sees half.
    proxy, takeovers = rescuer(stack.enter_context(breaking(llama, BEGINNING, without=["stop"])))

    answer = ask(proxy, CAPITAL, stream=True, max_tokens=20, stop=["capital of France is"])

    assert answer.text.startswith(BEGINNING) and " is" not in answer.text
    assert answer.finish_reason == "stop"
    assert takeovers() == 1


@pytest.mark.parametrize("lag", [3, 4, 5])
def test_a_word_that_vllm_splits_to_watch_for_a_stop_string_is_mended(
    serve, rope_vllm, llama, stack, lag
):
    url = stack.enter_context(breaking(rope_vllm, "The cap"))
    origin = table("[backends]", name="origin", url=url)
    proxy = serve(origin, backend("target", llama, role="fallback"))

    # vLLM keeps back one character fewer than the string has.
    answer = ask(proxy, CAPITAL, stream=True, max_tokens=20, stop=["#" * (lag + 1)])

    assert answer.text.startswith(SENTENCE)
    assert answer.rescued == "cut"
