"""Real vLLM with a wrong chat template, and without the end-of-turn token."""

import json
import subprocess

import pytest
from canonical import render

import servers
from answers import ask
from servers import MODEL, backend, table

pytestmark = pytest.mark.real

QUESTION = "What is the capital of France?"
MAX_TOKENS = 32

streamed_and_not = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


@pytest.fixture(scope="module")
def vllm(test_data):
    with (
        servers.spoilt(test_data, "template", "eos") as checkpoint,
        servers.real_server(test_data, "vllm", checkpoint, servers.FLOAT32) as server,
    ):
        yield server


@pytest.fixture(scope="module")
def canonical_ids(plumbline):
    return render(plumbline, MODEL, [{"role": "user", "content": QUESTION}])["token_ids"]


def answer_with_ids(server, stream=False):
    """The answer, and the prompt's ids as vLLM says that it used them."""
    extra = {"return_token_ids": True}
    answer = ask(server, QUESTION, stream=stream, max_tokens=MAX_TOKENS, extra_body=extra)
    return answer, answer.parts[0].prompt_token_ids


def test_the_faults_are_real_and_the_token_count_hides_the_first(vllm, canonical_ids):
    answer, ids = answer_with_ids(vllm)

    assert ids != canonical_ids and len(ids) == len(canonical_ids)
    assert "Paris" in answer.text and answer.finish_reason == "length"


@streamed_and_not
def test_enforce_gives_vllm_the_canonical_ids(serve, vllm, canonical_ids, stream):
    proxy = serve(table("canonicalize", mode="enforce"), backend("vllm", vllm))

    _, ids = answer_with_ids(proxy, stream)

    assert ids == canonical_ids
    proxy.wait_for(lambda: proxy.metrics().total("plumbline_prompts_enforced_total"))


@streamed_and_not
def test_auto_reports_the_template_and_leaves_it(serve, vllm, stream):
    proxy = serve(backend("vllm", vllm))

    def mismatches():
        return proxy.metrics().total("plumbline_prompt_mismatches_total", kind="text")

    from_probes = mismatches()
    _, ids = answer_with_ids(proxy, stream)

    assert ids == answer_with_ids(vllm)[1]
    proxy.wait_for(lambda: mismatches() > from_probes)
    assert proxy.metrics().total("plumbline_prompts_enforced_total") == 0
    (warning,) = [line for line in proxy.log().splitlines() if "prompt mismatch" in line]
    assert "enforce" in warning
    assert "France" not in proxy.log()


@streamed_and_not
@pytest.mark.parametrize("mode", ["auto", "enforce"])
def test_the_answer_stops_at_the_end_of_its_turn(serve, vllm, mode, stream):
    proxy = serve(table("canonicalize", mode=mode), backend("vllm", vllm))

    answer = ask(proxy, QUESTION, stream=stream, max_tokens=MAX_TOKENS)

    assert (answer.text, answer.finish_reason) == ("The capital of France is Paris.", "stop")


def test_check_names_the_template_first_and_then_the_missed_stop(plumbline, vllm):
    report = check(plumbline, vllm)

    assert [finding["kind"] for finding in report["findings"]] == ["prompt", "stop"]


@pytest.mark.slow
def test_a_vllm_with_sound_weights_can_be_the_reference(plumbline, test_data, vllm, llama):
    """Its own faults don't matter, since it is sent ids."""
    assert check(plumbline, llama, "--reference", vllm.url)["verdict"] == "pass"

    with (
        servers.spoilt(test_data, "rope") as checkpoint,
        servers.reference(plumbline, checkpoint) as faulty,
    ):
        report = check(plumbline, faulty, "--reference", vllm.url)
    assert [finding["kind"] for finding in report["findings"]][:2] == ["first_token", "answer"]


def check(plumbline, server, *flags):
    command = [plumbline, "check", "--json", "--model", MODEL, "--backend", server.url, *flags]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
