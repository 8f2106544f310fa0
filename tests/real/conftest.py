"""Real servers for the tests. A vLLM start costs minutes, so each is shared as far as it can be."""

from contextlib import ExitStack

import pytest

import servers
from servers import MODEL, table


@pytest.fixture(scope="session")
def llama(test_data):
    """A healthy llama-server."""
    with servers.real_server(test_data, "llamacpp") as server:
        yield server


@pytest.fixture(scope="session")
def rope_vllm(test_data):
    """vLLM with a wrong RoPE base: it starts well, then often loops."""
    with (
        servers.spoilt(test_data, "rope") as checkpoint,
        servers.real_server(test_data, "vllm", checkpoint, servers.FLOAT32) as server,
    ):
        yield server


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(plumbline, stack, request):
    """Starts a proxy from pieces of TOML. A test that fails shows its log and counters.

    It has no admission probes, so that a faulty backend gets requests, and no shadow unless asked.
    """
    failed_before = request.session.testsfailed

    def show(proxy):
        if request.session.testsfailed > failed_before:
            print(proxy.log(), *proxy.metrics().samples, sep="\n")

    def start(*pieces, model=MODEL, sample=0):
        config = table("model", source=model) if model else ""
        config += table("admission", enabled=False) + table("shadow", sample=sample, eject=False)
        proxy = stack.enter_context(servers.serve(plumbline, config + "".join(pieces)))
        stack.callback(show, proxy)
        proxy.wait_for(lambda: set(proxy.states().values()) == {"healthy"})
        return proxy

    return start
