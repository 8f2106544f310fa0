"""A real mixture of experts calls tools on vLLM, behind the right parser and behind a wrong one."""

import json
import subprocess
from contextlib import ExitStack

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

import servers
from servers import backend, table

pytestmark = pytest.mark.slow

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Gives a city's weather.", "parameters": CITY}


@pytest.fixture(scope="module")
def parsers(test_data):
    """The right one and the wrong one. In float32 the two would take 19 GB."""
    with ExitStack() as stack:

        def start(parser):
            flags = ["--enable-auto-tool-choice", f"--tool-call-parser={parser}"]
            server = servers.real_server(test_data, "vllm", GRANITE, *flags, name=GRANITE)
            return stack.enter_context(server)

        yield start("granite"), start("hermes")


def ask(server, *, stream):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    request = {
        "model": GRANITE,
        "messages": [{"role": "user", "content": "What is the weather in Oslo right now?"}],
        "tools": [{"type": "function", "function": WEATHER}],
        "temperature": 0,
        "max_tokens": 64,
    }
    if not stream:
        return client.chat.completions.create(**request).choices[0].message
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**request, stream=True):
        state.handle_chunk(chunk)
    return state.get_final_completion().choices[0].message


def calls(message):
    return [(it.function.name, json.loads(it.function.arguments)) for it in message.tool_calls]


@pytest.mark.parametrize("stream", [False, True])
def test_the_right_parser_raises_no_alarm(serve, parsers, stream):
    right, wrong = parsers
    proxy = serve(backend("right", right), backend("wrong", wrong, role="fallback"), model=None)

    assert calls(ask(proxy, stream=stream)) == [("get_weather", {"city": "Oslo"})]
    assert proxy.metrics().total("plumbline_broken_answers_total") == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_the_wrong_parser_spoils_comes_from_the_fallback(serve, parsers, stream):
    right, wrong = parsers
    proxy = serve(backend("wrong", wrong), backend("right", right, role="fallback"), model=None)

    answer = ask(proxy, stream=stream)

    assert calls(answer) == [("get_weather", {"city": "Oslo"})] and not answer.content
    assert proxy.metrics().total("plumbline_broken_answers_total", backend="wrong") == 1


def test_a_lone_wrong_parser_gives_its_answer_as_it_came(serve, parsers):
    _, wrong = parsers
    proxy = serve(backend("wrong", wrong), table("guard", max_call_hold="1h"), model=None)

    def written(server):
        answer = ask(server, stream=True)
        return answer.content, [call.function.arguments for call in answer.tool_calls or []]

    assert written(proxy) == written(wrong)
    assert proxy.metrics().total("plumbline_broken_answers_total", backend="wrong") == 1


def test_a_check_without_a_model_tells_the_two_apart(plumbline, parsers):
    def check(server):
        command = [plumbline, "check", "--json", "--backend", server.url]
        return json.loads(subprocess.run(command, capture_output=True, check=False).stdout)

    right, wrong = map(check, parsers)

    assert (right["verdict"], wrong["verdict"]) == ("pass", "fail")
    assert "--tool-call-parser" in wrong["findings"][0]["cause"]


def test_responses_and_messages_with_tools_have_their_prompts_checked(serve, parsers):
    right, _ = parsers
    proxy = serve(backend("right", right), model=GRANITE)
    question = [{"role": "user", "content": "What is the weather in Oslo right now?"}]
    tool = {"name": "get_weather", "description": "Gives a city's weather.", "input_schema": CITY}

    for route, fields in {
        "messages": {"messages": question, "tools": [tool], "max_tokens": 1},
        "responses": {"input": question, "tools": [WEATHER | {"type": "function"}]},
    }.items():
        servers.post(f"{proxy.url}/v1/{route}", {"model": GRANITE, "temperature": 0, **fields})

    def count(metric, **labels):
        return proxy.metrics().total(f"plumbline_{metric}_total", **labels)

    proxy.wait_for(lambda: count("prompt_checks") + count("prompts_skipped") == 2)
    assert count("prompt_checks", result="same") == 2


def test_the_reference_judges_a_real_mixture_of_experts(plumbline, serve, parsers):
    right, _ = parsers
    command = [plumbline, "check", "--json", "--model", GRANITE, "--backend", right.url]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    print(report["noise"], report["findings"], report["notes"])
    assert report["verdict"] == "pass"

    proxy = serve(backend("right", right), model=GRANITE, sample=1)
    question = [{"role": "user", "content": "Name three rivers."}]
    servers.post(
        f"{proxy.url}/v1/chat/completions",
        {"model": GRANITE, "messages": question, "max_tokens": 24},
    )
    proxy.wait_for(lambda: proxy.metrics().total("plumbline_shadow_score_count") > 0)
