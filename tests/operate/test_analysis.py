"""The canary's gates. Prometheus's own engine answers the queries, on series made up here."""

import math
import re

import pytest
import yaml
from manifests import ROLLOUT, chart, named, run

STABLE = {"ok": 965, "loop": 5, "error": 5, "broken": 5, "length": 20}


@pytest.fixture(scope="module")
def rendered():
    return chart(ROLLOUT)


@pytest.fixture
def measure(rendered, tmp_path):
    """Argo's word for each metric of a template, ten minutes into a step."""

    def measure(template, series):
        metrics = rendered.get("AnalysisTemplate", template)["spec"]["metrics"]
        rows = [{"series": name, "values": values} for name, values in series.items()]
        return {metric["name"]: judge(metric, evaluate(metric, rows)) for metric in metrics}

    def evaluate(metric, rows):
        query = re.sub(r"\{\{args\.(\w+)\}\}", r"\1", metric["provider"]["prometheus"]["query"])
        # Told to expect nothing, promtool prints what it got.
        case = {"expr": query, "eval_time": "10m", "exp_samples": []}
        tests = [{"interval": "1m", "input_series": rows, "promql_expr_test": [case]}]
        (tmp_path / "test.yml").write_text(yaml.safe_dump({"tests": tests}))
        done = run("promtool", "test", "rules", tmp_path / "test.yml", check=False)
        if done.returncode == 0:
            return []
        [got] = re.findall(r"got: (.*)", done.stdout + done.stderr)
        return sorted(map(float, re.findall(r"\} ([^,\s]+)", got)), reverse=True)

    return measure


def judge(metric, result):
    """The conditions are in expr, which for these few operators reads like Python."""

    def holds(key):
        return eval(metric[key].replace("&&", "and"), {"result": result})

    if holds("failureCondition"):
        return "failed"
    return "passed" if "successCondition" not in metric or holds("successCondition") else "waits"


def attempts(revision, per_minute, pods=1, namespace="models", backend="engine"):
    labels = f'namespace="{namespace}", backend="{backend}", revision="{revision}"'
    return {
        f'plumbline_first_attempts_total{{{labels}, pod="{pod}", outcome="{outcome}"}}': (
            f"0+{per_minute.get(outcome, 0)}x10"
        )
        for pod in range(pods)
        for outcome in STABLE
    }


def every(word, **but):
    """Without times to compare, those two pass."""
    shares = {"loop": word, "error": word, "broken": word, "length": word}
    return shares | {"first-token": "passed", "between-tokens": "passed"} | but


def times(revision, histogram, per_minute, median, spread):
    """Times that lie evenly, on a log scale, within the factor `spread` of `median`."""
    labels = f'namespace="models", backend="engine", revision="{revision}"'
    series = {f"plumbline_{histogram}_seconds_count{{{labels}}}": f"0+{per_minute}x10"}
    for bound in [0.002 * 1.2**step for step in range(64)] + [math.inf]:
        below = min(max(0.5 + math.log(bound / median) / (2 * math.log(spread)), 0), 1)
        name = f'plumbline_{histogram}_seconds_bucket{{{labels}, le="{bound}"}}'
        series[name] = f"0+{below * per_minute:.4f}x10"
    return series


@pytest.mark.parametrize(
    ("per_minute", "first_token", "between_tokens", "expected"),
    [
        (30, 1, 0.03, {}),
        (30, 1.1, 0.034, {}),
        (30, 2, 0.03, {"first-token": "failed"}),
        (30, 1, 0.06, {"between-tokens": "failed"}),
        (4, 1.5, 0.03, {"first-token": "waits"}),
        (1, 2, 0.06, {}),
    ],
)
def test_a_canarys_times_are_held_against_the_stable_pods(
    measure, per_minute, first_token, between_tokens, expected
):
    series = attempts("stable", STABLE) | attempts("canary", STABLE)
    series |= times("stable", "first_turn_latency", 300, 1, 4)
    series |= times("stable", "time_between_tokens", 300, 0.03, 1.1)
    series |= times("canary", "first_turn_latency", per_minute, first_token, 4)
    series |= times("canary", "time_between_tokens", per_minute, between_tokens, 1.1)

    assert measure("llm-answers", series) == every("passed", **expected)


@pytest.mark.parametrize(
    ("canary", "expected"),
    [
        (STABLE, every("passed")),
        ({"ok": 50}, every("passed")),
        ({"ok": 27, "loop": 3}, every("passed", loop="failed")),
        ({"ok": 90, "error": 10}, every("passed", error="failed")),
        ({"ok": 90, "broken": 10}, every("passed", broken="failed")),
        ({"ok": 70, "length": 30}, every("passed", length="failed")),
        # Surely worse, but within the margin.
        (STABLE | {"loop": 15}, every("passed")),
        # Too few to tell either way.
        ({"ok": 1}, every("waits")),
        ({"ok": 1, "loop": 0.1}, every("waits")),
        ({}, every("waits")),
    ],
)
def test_a_canary_is_held_against_the_stable_pods(measure, canary, expected):
    series = attempts("stable", STABLE, pods=3) | attempts("canary", canary)

    assert measure("llm-answers", series) == expected


@pytest.mark.parametrize(
    "series",
    [
        {},
        attempts("stable", STABLE),
        attempts("canary", STABLE),
        attempts("canary", STABLE) | attempts("stable", {}),
    ],
)
def test_no_data_is_not_a_pass(measure, series):
    assert measure("llm-answers", series) == every("waits")


def test_a_model_that_loops_everywhere_blames_no_canary(measure):
    looping = {"ok": 900, "loop": 100}
    series = attempts("stable", looping, pods=3) | attempts("canary", looping)

    assert measure("llm-answers", series) == every("passed")


def test_a_revisions_pods_are_summed_and_nothing_else_is(measure):
    others = attempts("canary", {"loop": 500}, namespace="other")
    others |= attempts("canary", {"error": 500}, backend="fallback")
    others |= attempts("older", {"length": 500}) | attempts("stable", STABLE)

    assert measure("llm-answers", others | attempts("canary", {"ok": 1})) == every("waits")
    assert measure("llm-answers", others | attempts("canary", {"ok": 1}, 50)) == every("passed")


@pytest.mark.parametrize(
    ("canary", "stable", "expected"), [(0, 0, "passed"), (1, 0, "failed"), (1, 1, "passed")]
)
def test_a_canary_that_alone_is_found_wrong_fails(measure, canary, stable, expected):
    name = 'plumbline_backend_verdict{namespace="models", backend="engine", verdict="wrong"'
    series = {
        f'{name}, revision="canary"}}': f"{canary}+0x10",
        f'{name}, revision="stable"}}': f"{stable}+0x10",
    }

    assert measure("llm-verdicts", series) == {"wrong": expected}


def test_a_margin_of_null_takes_its_measure_out():
    rendered = chart(
        ROLLOUT | {"rollout.margins.broken": None, "rollout.slowdown.firstToken": None}
    )
    metrics = rendered.get("AnalysisTemplate", "llm-answers")["spec"]["metrics"]

    assert {metric["name"] for metric in metrics} == {"loop", "error", "length", "between-tokens"}


def test_a_step_without_a_verdict_cannot_run_out_as_a_success(rendered):
    for metric in rendered.get("AnalysisTemplate", "llm-answers")["spec"]["metrics"]:
        assert metric["inconclusiveLimit"] == metric["count"] - 1


def test_a_prometheus_that_is_away_for_a_while_rolls_nothing_back(rendered):
    for template in ("llm-answers", "llm-verdicts"):
        for metric in rendered.get("AnalysisTemplate", template)["spec"]["metrics"]:
            assert metric["consecutiveErrorLimit"] * 10 >= 30 * 60


def test_each_step_is_gated_and_gives_its_templates_their_arguments(rendered):
    canary = rendered.get("Rollout", "llm")["spec"]["strategy"]["canary"]
    analyses = [canary["analysis"], *(step["analysis"] for step in canary["steps"][1::2])]

    used = [[entry["templateName"] for entry in analysis["templates"]] for analysis in analyses]
    assert used == [["llm-verdicts"], ["llm-answers", "llm-check"], ["llm-answers"]]
    for analysis, names in zip(analyses, used, strict=True):
        for name in names:
            for argument in rendered.get("AnalysisTemplate", name)["spec"].get("args", []):
                assert "valueFrom" in named(analysis["args"], argument["name"])
