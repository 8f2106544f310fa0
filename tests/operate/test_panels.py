"""A real Prometheus scrapes real proxies, and answers what the dashboards and alerts would ask."""

import json
import math
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests
import yaml
from live_fleet import moody, prometheus, write_model

import servers
from servers import table

FOLDER = Path(__file__).resolve().parents[2] / "dashboards"
BOARDS = {path.stem: json.loads(path.read_text()) for path in FOLDER.glob("*.json")}
QUERIES = {
    (name, panel["title"], target["refId"]): target["expr"]
    for name, board in BOARDS.items()
    for panel in board["panels"]
    for target in panel.get("targets", [])
}


def expand(query, **chosen):
    """As Grafana does, with "All" for each filter that isn't chosen."""
    values = {"__rate_interval": "10m", "__range": "1h"} | chosen
    return re.sub(r"\$(\w+)", lambda name: values.get(name[1], ".*"), query)


def ask(proxy, number, mood="", **changes):
    messages = [{"role": "user", "content": f"question {number}"}]
    request = {"model": "tiny", "messages": messages, "max_tokens": 8, "temperature": 0}
    with requests.Session() as client:
        client.trust_env = False
        body = request | {"stream": True, "user": mood} | changes
        client.post(f"{proxy.url}/v1/chat/completions", json=body).raise_for_status()


@pytest.fixture(scope="module")
def live(plumbline, tmp_path_factory):
    """A gateway with a canary, and two sidecars: a sound revision and a broken one."""
    if not (shutil.which("prometheus") and shutil.which("promtool")):
        pytest.skip("needs prometheus and promtool")
    folder = tmp_path_factory.mktemp("models")
    with ExitStack() as stack:
        sound, broken = (
            stack.enter_context(servers.reference(plumbline, model, "--threads=1", name="tiny"))
            for model in (write_model(folder / "a"), write_model(folder / "b", is_broken=True))
        )
        moody_url = stack.enter_context(moody(sound))

        def serve(*pieces, mode="guard", eject=True):
            config = f'mode = "{mode}"\n' + table("model", source=str(folder / "a"), names=["tiny"])
            config += table("shadow", url=sound.url, sample=1, eject=eject) + "".join(pieces)
            return stack.enter_context(servers.serve(plumbline, config))

        def backend(name, url, role="serve"):
            return table("[backends]", name=name, url=url, role=role, precision="bf16")

        fallback = backend("fallback", sound.url, "fallback")
        gateway = serve(
            table("rollout", steps=[0.5]),
            backend("stable", moody_url),
            backend("next", sound.url, "canary"),
            fallback,
        )
        # Its one loop convicts it, and an ejection would show it as wrong until its next exam.
        old = serve(backend("engine", moody_url), fallback, eject=False)
        new = serve(backend("engine", broken.url), fallback, mode="observe")
        targets = [
            (gateway, {"job": "gateway"}),
            (old, {"namespace": "llm", "revision": "old"}),
            (new, {"namespace": "llm", "revision": "new"}),
        ]
        server = stack.enter_context(prometheus(targets, FOLDER / "alerts.yml"))
        server.wait_for(lambda: len(server.query("plumbline_build_info")) == len(targets), 120)

        for number in range(30):
            for proxy in (gateway, old, new):
                ask(proxy, number)
        # Once each, so that a counter which didn't start at zero would show no rate.
        ask(old, 0, "loop", max_tokens=64, temperature=1, seed=1)
        ask(old, 0, "fail")
        yield SimpleNamespace(server=server, gateway=gateway, old=old, new=new)


def shows(live, board, title, label, **chosen):
    """A panel's values by one label."""
    found = live.server.query(expand(QUERIES[board, title, "A"], **chosen))
    return {labels.get(label): value for labels, value in found}


def eventually(live, get, expected):
    def holds():
        # A rate has no series until its target has been scraped again.
        with suppress(KeyError):
            return get() == expected

    with suppress(RuntimeError):
        live.server.wait_for(holds, 60)
    assert get() == expected


def test_the_committed_json_is_what_the_sources_generate(tmp_path):
    subprocess.run([sys.executable, FOLDER / "generate.py", tmp_path], check=True)
    fresh = {path.stem: json.loads(path.read_text()) for path in tmp_path.iterdir()}
    assert fresh == BOARDS, "run dashboards/generate.py"


def test_queries_use_only_their_dashboards_variables():
    for (name, *_), query in QUERIES.items():
        declared = {variable["name"] for variable in BOARDS[name]["templating"]["list"]}
        assert set(re.findall(r"\$(\w+)", query)) <= declared | {"__rate_interval", "__range"}


def test_every_query_returns_numbers(live):
    def silent():
        return [
            key
            for key, query in QUERIES.items()
            if all(math.isnan(value) for _, value in live.server.query(expand(query)))
        ]

    eventually(live, silent, [])


def test_the_overview_names_the_wrong_backend(live):
    instance = live.new.admin.removeprefix("http://")
    eventually(live, lambda: shows(live, "overview", "Wrong backends", ""), {None: 1})
    listed = live.server.query(expand(QUERIES["overview", "Which ones", "A"]))
    assert [(row["instance"], row["backend"]) for row, rank in listed if rank == 4] == [
        (instance, "engine")
    ]
    assert shows(live, "overview", "Wrong backends", "", job="gateway") == {None: 0}
    assert shows(live, "overview", "Wrong backends", "", instance=instance) == {None: 1}
    assert shows(live, "overview", "Wrong backends", "", backend="fallback") == {None: 0}


def test_a_first_event_shows_in_a_rate(live):
    eventually(live, lambda: set(shows(live, "overview", "Backend failures", "cause")), {"error"})
    eventually(
        live, lambda: shows(live, "overview", "Rescued answers", "backend")["engine"] > 0, True
    )
    assert shows(live, "overview", "Backend failures", "cause", job="gateway") == {"none": 0}


def test_the_canary_view_tells_revisions_apart(live):
    def view(title):
        return shows(live, "canary", title, "revision", namespace="llm")

    eventually(live, lambda: view("Verdict"), {"old": 1, "new": 4})
    eventually(live, lambda: view("Errors")["old"] > 0 == view("Errors")["new"], True)
    eventually(live, lambda: view("Mean score of samples")["new"] > 0.5, True)
    assert view("Engines") == {"old": 1, "new": 1}


def test_each_filter_has_choices(live):
    for board in BOARDS.values():
        for variable in board["templating"]["list"][1:]:
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            assert live.server.ask(f"label/{label}/values", **{"match[]": expand(series)})


def test_alerts_read_series_that_exist_and_only_the_wrong_backend_pages(live):
    rules = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]
    for rule in rules:
        for selector in re.findall(r"(?<!:)\bplumbline_\w+(?:\{.*?\})?", rule["expr"]):
            # This series exists only while a conviction waits for its exam.
            lasting = selector.replace('reason="unconfirmed"', 'reason!=""')
            assert live.server.query(lasting), selector

    def paging():
        found = live.server.query('ALERTS{severity="critical"}')
        return [(labels["alertname"], labels["revision"]) for labels, _ in found]

    eventually(live, paging, [("PlumblineBackendWrong", "new")])
    assert not [
        rule for rule in live.server.ask("rules")["groups"][0]["rules"] if rule.get("lastError")
    ]


def test_promtool_finds_nothing_amiss(live):
    for proxy in (live.gateway, live.old):
        page = servers.get(f"{proxy.admin}/metrics")
        subprocess.run(["promtool", "check", "metrics"], input=page, text=True, check=True)


def test_the_processes_cpu_time_is_the_kernels(live):
    def by_ps():
        return int(subprocess.check_output(["ps", "-o", "times=", "-p", str(live.old.process.pid)]))

    before = by_ps()
    seconds = live.old.metrics().total("plumbline_process_cpu_seconds_total")
    assert seconds > 0 and before <= seconds < by_ps() + 1
