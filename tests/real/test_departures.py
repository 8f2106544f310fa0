"""The reference and the client can each go away without harm."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from answers import ask, client
from servers import MODEL, backend, table

pytestmark = pytest.mark.real


def children(pid):
    found = []
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            if f"\nPPid:\t{pid}\n" in status.read_text(errors="replace"):
                found.append(int(status.parent.name))
    return found


def test_a_killed_reference_harms_no_request_and_comes_back(serve, llama):
    proxy = serve(backend("llama", llama), sample=1)
    question = "What is DNA?"
    expected = ask(llama, question, stream=False, max_tokens=16).text

    def request(stream=False, **options):
        answer = ask(proxy, question, stream=stream, max_tokens=16, **options)
        assert (answer.text, answer.rescued) == (expected, None)

    def checks():
        return proxy.metrics().total("plumbline_shadow_checks_total", result="match")

    proxy.wait_for(lambda: proxy.status()["reference"] == "up")
    request()
    proxy.wait_for(checks)
    (first,) = victims = children(proxy.process.pid)

    def crash(text):
        while victims:
            os.kill(victims.pop(), signal.SIGKILL)

    # One sample is on its way to the reference, and one answer on its way to the client.
    request()
    request(stream=True, on_text=crash)
    request()
    request(stream=True)

    proxy.wait_for(lambda: set(children(proxy.process.pid)) - {first})
    proxy.wait_for(lambda: proxy.status()["reference"] == "up")
    before = checks()
    request()
    proxy.wait_for(lambda: checks() > before)
    assert proxy.metrics().total("plumbline_answers_total", outcome="complete") == 6
    assert proxy.metrics().total("plumbline_shadow_checks_total", result="mismatch") == 0


def test_the_backend_stops_generating_when_the_client_leaves(serve, rope_vllm, llama):
    backends = backend("vllm", rope_vllm), backend("llama", llama, role="fallback")
    proxy = serve(table("guard", on_loop="observe"), *backends)
    max_tokens = 1900

    def vllm(name):
        return rope_vllm.metrics().total(f"vllm:{name}")

    before = vllm("generation_tokens_total")
    with (
        client(proxy) as api,
        api.chat.completions.create(
            model=MODEL,
            messages=[{"role": "user", "content": "Write a long story."}],
            max_tokens=max_tokens,
            stream=True,
            extra_body={"ignore_eos": True},
        ),
    ):
        rope_vllm.wait_for(lambda: vllm("num_requests_running"))

    # vLLM updates its gauges only as it works, so give it other work until they show none.
    def is_idle():
        ask(rope_vllm, "Hello", stream=False, max_tokens=1)
        return vllm("num_requests_running") == 0

    rope_vllm.wait_for(is_idle)
    assert vllm("generation_tokens_total") - before < max_tokens / 2
    assert proxy.metrics().total("plumbline_failovers_total") == 0
    assert proxy.metrics().total("plumbline_backend_failures_total") == 0
