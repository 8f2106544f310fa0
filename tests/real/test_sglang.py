"""Real SGLang, as the first backend and as the fallback."""

import pytest
from breaker import breaking
from test_apis import CAPITAL, SENTENCE, message, response

import servers
from answers import ask
from servers import MODEL, backend, table

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def sglang(test_data):
    with servers.real_server(test_data, "sglang") as server:
        yield server


def test_it_is_recognised_and_its_prompts_are_canonical(serve, sglang):
    proxy = serve(backend("sglang", sglang), table("canonicalize", mode="enforce"))

    answer = ask(proxy, CAPITAL, stream=True, max_tokens=20)

    assert answer.text == ask(sglang, CAPITAL, stream=True, max_tokens=20).text
    [status] = proxy.status()["backends"]
    is_on = {it["name"] for it in status["protections"] if it["on"]}
    assert status["dialect"] == "sglang"
    assert {"enforce", "continue_text", "steer", "prompt_check", "other_apis"} <= is_on
    proxy.wait_for(lambda: proxy.metrics().total("plumbline_prompts_enforced_total"))
    assert proxy.metrics().total("plumbline_prompt_mismatches_total") == 0


@pytest.mark.parametrize(("model", "method"), [(MODEL, "ids"), (None, "prefill")])
def test_it_finishes_an_answer_that_another_server_broke_off(
    serve, stack, llama, sglang, model, method
):
    origin = table("[backends]", url=stack.enter_context(breaking(llama, "The capital of")))
    proxy = serve(origin, backend("sglang", sglang, role="fallback"), model=model)

    answer = ask(proxy, CAPITAL, stream=True, max_tokens=20)

    assert answer.text.startswith(SENTENCE.rstrip(".")) and answer.rescued == "cut"
    assert proxy.metrics().total("plumbline_failovers_total", method=method) == 1


@pytest.mark.parametrize("asking", [response, message])
def test_its_own_answer_is_finished_elsewhere(serve, stack, llama, sglang, asking):
    origin = table("[backends]", url=stack.enter_context(breaking(sglang, "The capital of")))
    proxy = serve(origin, backend("llama", llama, role="fallback"), model=None)

    answer = asking(proxy, CAPITAL, 20, stream=True)

    assert answer.text.startswith(SENTENCE.rstrip(".")) and answer.rescued == "cut"
