"""An upgrade between real llama-servers: to one that writes garbage, and to one that is fine."""

import pytest

import servers
from answers import ask
from servers import backend, table

pytestmark = pytest.mark.real

QUESTION = "What is the capital of France?"
# Enough of the broken server's dots for the guard to suspect them.
MAX_TOKENS = 48
MAX_REQUESTS = 300
# More would only take the CPU from the exams.
REQUESTS_DURING_ADMISSION = 4


@pytest.fixture(scope="module")
def broken(test_data):
    with (
        servers.spoilt(test_data, "nan") as checkpoint,
        servers.real_server(test_data, "llamacpp", checkpoint) as server,
    ):
        yield server


@pytest.fixture(scope="module")
def good_answer(llama):
    return ask(llama, QUESTION, stream=False, max_tokens=MAX_TOKENS).text


@pytest.fixture
def upgrade(plumbline, stack, llama, tmp_path):
    """Starts a proxy at once, with `llama` serving and this canary."""

    def start(new, *settings, share):
        config = f"state_dir = '{tmp_path}'\n" + "".join(settings)
        config += table("rollout", steps=[share], min_step="0s")
        config += table("rollout.margins", loops=0.6, errors=0.6, length=0.6, broken=0.6)
        config += backend("old", llama) + backend("new", new, role="canary")
        proxy = stack.enter_context(servers.serve(plumbline, config, probed=False))
        stack.callback(lambda: print(proxy.log()))
        return proxy

    return start


def ask_until_decided(proxy, good_answer):
    for count in range(MAX_REQUESTS):
        answer = ask(proxy, QUESTION, stream=False, max_tokens=MAX_TOKENS)
        assert (answer.text, answer.finish_reason) == (good_answer, "stop")
        if count == REQUESTS_DURING_ADMISSION:
            proxy.wait_for(lambda: "probing" not in proxy.states().values())
        rollout = proxy.status()["rollout"]
        if rollout["state"] != "running":
            return rollout
    pytest.fail(f"undecided: {rollout}")


def first_attempts(proxy, name):
    return proxy.metrics().total("plumbline_first_attempts_total", backend=name)


def test_the_fault_is_real(broken, good_answer):
    answer = ask(broken, QUESTION, stream=False, max_tokens=16)

    assert "Paris" in good_answer
    assert "Paris" not in answer.text
    assert answer.finish_reason == "length"


def test_the_broken_version_is_refused_before_any_request_reaches_it(upgrade, broken, good_answer):
    proxy = upgrade(broken, share=0.9)

    rollout = ask_until_decided(proxy, good_answer)

    assert (rollout["state"], rollout["reason"]) == ("rolled_back", "it was ejected: garbage")
    assert first_attempts(proxy, "new") == 0


def test_without_admission_it_is_rolled_back_unseen(upgrade, broken, good_answer):
    proxy = upgrade(broken, table("admission", enabled=False), share=0.25)

    rollout = ask_until_decided(proxy, good_answer)

    assert rollout["state"] == "rolled_back"
    assert rollout["reason"].startswith("loops: 100.0%")
    rescues = proxy.metrics().total("plumbline_failovers_total", to="old")
    assert rescues == first_attempts(proxy, "new") > 0


def test_a_healthy_version_is_promoted(upgrade, stack, test_data, good_answer):
    proxy = upgrade(stack.enter_context(servers.real_server(test_data, "llamacpp")), share=0.5)

    assert ask_until_decided(proxy, good_answer)["state"] == "promoted"

    before = first_attempts(proxy, "new")
    for _ in range(3):
        ask(proxy, QUESTION, stream=False, max_tokens=MAX_TOKENS)
    assert first_attempts(proxy, "new") == before + 3
