"""The containers that the chart and the component render, run as processes through a pod's life."""

import http.client
import re
import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path

import openai
import pytest
from manifests import ROLLOUT, chart, containers, kustomized
from pods import Engine, Service, Sidecar, contained, project, readdressed, serving

import servers
from servers import MODEL, REPLY_SECONDS

ENGINE, FALLBACK = r"http://127\.0\.0\.1:8001", r"http://llm-fallback:8000"
REFERENCE = r"http://llm-reference-\w+:8090"
MESSAGES = [{"role": "user", "content": Engine.QUESTION}]
HEALTHY = "It is one of the pods that answer as they should.".split()  # noqa: SIM905
LOOPING = ["and the same again"] * 400


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start(plumbline, stack, tmp_path):
    def start(rendered, addresses, name="pod"):
        return stack.enter_context(Sidecar.start(plumbline, rendered, tmp_path / name, addresses))

    return start


def ask(sidecar, **options):
    client = openai.OpenAI(base_url=f"{sidecar.url}/v1", api_key="none", max_retries=0)
    return client.chat.completions.create(model=MODEL, messages=MESSAGES, **options)


def words(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks).split()


def download(volume, *patterns):
    """Puts the model's files into a pod's volume, as the engine's own download would."""
    from huggingface_hub import snapshot_download

    snapshot = Path(snapshot_download(MODEL, allow_patterns=patterns))
    repo = volume / "hub" / snapshot.parents[1].name
    for file in (file for pattern in patterns for file in snapshot.glob(pattern)):
        copy = repo / file.relative_to(snapshot.parents[1])
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    (repo / "refs").mkdir(exist_ok=True)
    (repo / "refs/main").write_text(snapshot.name)


@pytest.mark.real
@pytest.mark.usefixtures("test_data")
def test_it_starts_before_the_engine_and_reads_the_model_that_the_engine_downloads(
    plumbline, start, stack, tmp_path
):
    port = stack.enter_context(serving(Service()))
    values = {"fallback.enabled": False, "config.admission.enabled": False}
    sidecar = start(chart(values), {ENGINE: port.url})

    assert sidecar.passes(sidecar.container["startupProbe"])
    sidecar.wait_for(lambda: sidecar.states() == {"engine": "down"})
    assert sidecar.passes(sidecar.container["livenessProbe"]) and not sidecar.is_ready()

    download(tmp_path / "pod/models", "*.json")
    port.endpoints = [stack.enter_context(servers.reference(plumbline))]
    sidecar.wait_for(sidecar.is_ready)

    assert ask(sidecar, max_tokens=2).choices[0].message.content
    sidecar.wait_for(
        lambda: sidecar.metrics().total("plumbline_prompt_checks_total", result="same")
    )
    assert "ERROR" not in sidecar.log()


@pytest.mark.parametrize("source", ["chart", "component"])
def test_a_stopping_pod_keeps_its_engine_until_the_last_stream_has_ended(start, stack, source):
    rendered = chart({"fallback.enabled": False}) if source == "chart" else kustomized()
    engine = stack.enter_context(serving(Engine(HEALTHY)))
    sidecar = start(rendered, {ENGINE: engine.url, '"5s"': '"2s"'})
    sidecar.wait_for(sidecar.is_ready)
    idle = http.client.HTTPConnection(sidecar.url.removeprefix("http://"), timeout=REPLY_SECONDS)
    idle.request("GET", "/v1/models")
    idle.getresponse().read()
    engine.go.clear()
    stream = ask(sidecar, stream=True)
    first = next(stream)

    with ThreadPoolExecutor() as kubelet:
        try:
            engines_hook = kubelet.submit(sidecar.run_engines_hook)
            sidecar.run_own_hook()
            sidecar.wait_for(lambda: not sidecar.is_ready())

            assert idle.sock.recv(1) == b"", "a client that keeps its connection is sent away"
            assert not wait([engines_hook], timeout=1).done
        finally:
            engine.go.set()
        assert words([first, *stream]) == HEALTHY
        assert engines_hook.result()
    assert sidecar.process.wait(REPLY_SECONDS) == 0


def test_an_engine_that_failed_its_probe_is_let_go_and_the_sidecar_stays(start, stack):
    port = stack.enter_context(serving(Service()))
    sidecar = start(chart({"fallback.enabled": False}), {ENGINE: port.url})

    assert sidecar.run_engines_hook()

    port.endpoints = [stack.enter_context(serving(Engine(HEALTHY)))]
    sidecar.wait_for(sidecar.is_ready)
    assert words(ask(sidecar, stream=True)) == HEALTHY


def test_an_upgrade_to_guard_reaches_the_running_sidecar(start, stack, tmp_path):
    engine = stack.enter_context(serving(Engine(HEALTHY)))
    values, addresses = {"fallback.enabled": False}, {ENGINE: engine.url}
    sidecar = start(chart(values), addresses)
    sidecar.wait_for(sidecar.is_ready)
    engine.go.clear()
    stream = ask(sidecar, stream=True)

    upgraded = chart(values | {"config.mode": "guard"})
    project(tmp_path / "pod/config", readdressed(upgraded.config(), addresses))
    sidecar.wait_for(lambda: sidecar.status()["mode"] == "guard")

    engine.go.set()
    assert words(stream) == HEALTHY and sidecar.is_ready()


@pytest.fixture
def fleet(start, stack):
    """Guarding sidecars behind one fallback Service, each with an engine that says these words."""

    def fleet(*answers):
        service = stack.enter_context(serving(Service()))
        rendered = chart({"config.mode": "guard", "config.guard": {"nudge": False}})
        engines = [stack.enter_context(serving(Engine(words))) for words in answers]
        sidecars = [
            start(rendered, {ENGINE: engine.url, FALLBACK: service.url}, f"pod-{index}")
            for index, engine in enumerate(engines)
        ]
        for sidecar in sidecars:
            sidecar.wait_for(sidecar.is_ready)
        service.endpoints = sidecars
        for sidecar in sidecars:
            sidecar.wait_for(lambda sidecar=sidecar: sidecar.states()["fallback"] == "healthy")
        return engines, sidecars

    return fleet


def total(sidecars, metric, **labels):
    return sum(sidecar.metrics().total(f"plumbline_{metric}", **labels) for sidecar in sidecars)


def test_a_rescue_never_returns_to_its_own_pod_and_is_counted_once(fleet):
    (looping, *others), sidecars = fleet(LOOPING, HEALTHY, HEALTHY)

    answers = [ask(sidecars[0]).choices[0].message.content.split() for _ in range(12)]

    assert answers == [HEALTHY] * 12
    assert (looping.asked, sum(engine.asked for engine in others)) == (12, 12)
    sidecars[0].wait_for(lambda: total(sidecars, "answers_total", outcome="rescued") == 12)
    for metric in ("answers_total", "first_attempts_total", "failovers_total"):
        assert total(sidecars, metric) == 12
    assert total(sidecars[:1], "first_attempts_total", backend="engine", outcome="loop") == 12


def test_a_rescue_that_loops_too_goes_no_further(fleet):
    engines, sidecars = fleet(LOOPING, LOOPING)

    ask(sidecars[0])

    assert [engine.asked for engine in engines] == [1, 1]
    assert total(sidecars[1:], "loops_total") == 0


def test_a_client_that_poses_as_a_pod_is_guarded_and_never_sent_to_the_pool(fleet):
    engines, sidecars = fleet(LOOPING, HEALTHY)

    ask(sidecars[0], extra_headers={"x-plumbline-rescue": "1"})

    sidecars[0].wait_for(lambda: total(sidecars[:1], "loops_total"))
    assert [engine.asked for engine in engines] == [1, 0]


def test_a_lone_pod_answers_without_rescuing_itself(fleet):
    [engine], [sidecar] = fleet(LOOPING)

    assert ask(sidecar).choices[0].message.content.startswith(LOOPING[0])
    assert engine.asked == 1 and total([sidecar], "failovers_total") == 0


@pytest.mark.slow
@pytest.mark.real
@pytest.mark.usefixtures("test_data")
def test_the_shared_reference_serves_the_sidecar_and_the_check_job(
    plumbline, start, stack, tmp_path
):
    values = {"reference.enabled": True, "reference.device": "cpu", "fallback.enabled": False}
    values |= {"model.volume": {"persistentVolumeClaim": {"claimName": "models"}}}
    rendered, volumes = chart(ROLLOUT | values), tmp_path / "pod"
    download(volumes / "models", "*.json", "model.safetensors")
    reference = stack.enter_context(contained(plumbline, rendered, "reference", volumes, {}))
    url = reference.wait_for(lambda: re.search(r"listening on (\S+)\n", reference.log()))[1]
    engine = stack.enter_context(servers.reference(plumbline))
    addresses = {ENGINE: engine.url, "http://llm-canary:8001": engine.url, REFERENCE: url}

    probe = containers(rendered.pod("reference"))["reference"]["startupProbe"]
    servers.get(url + probe["httpGet"]["path"])
    with pytest.raises(OSError, match="401"):
        servers.post(f"{url}/plumbline/v1/score", {"token_ids": [1]})
    with contained(plumbline, rendered, "check", volumes, addresses) as job:
        assert job.process.wait(REPLY_SECONDS) == 0, job.log()
    sidecar = start(rendered, addresses)
    sidecar.wait_for(lambda: total([sidecar], "exams_total", grade="sound"))
