"""The alert rules, as promtool runs them, and the pages that go with them."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).resolve().parents[2]
CASES = ROOT / "dashboards/alerts.test.yml"
RULES = yaml.safe_load((ROOT / "dashboards/alerts.yml").read_text())["groups"][0]["rules"]
ALERTS = {rule["alert"]: rule for rule in RULES if "alert" in rule}


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_alerts_fire_and_stay_quiet_as_the_cases_say():
    rules = ROOT / "dashboards/alerts.yml"
    subprocess.run(["promtool", "check", "rules", "--lint-fatal", rules], check=True)
    subprocess.run(["promtool", "test", "rules", CASES], check=True)


def test_each_alert_fires_in_some_case():
    assert set(re.findall(r'alertname="(\w+)"', CASES.read_text())) == set(ALERTS)


def test_the_healthy_case_feeds_every_metric_that_an_alert_reads():
    def metrics(text):
        return set(re.findall(r"(?<!:)\bplumbline_\w+", text))

    healthy = yaml.safe_load(CASES.read_text())["tests"][0]
    assert not any(check["exp_samples"] for check in healthy["promql_expr_test"])
    assert metrics(" ".join(rule["expr"] for rule in RULES)) <= metrics(yaml.dump(healthy))


def test_each_alert_says_what_to_do_and_is_in_the_runbook():
    runbook = (ROOT / "docs/runbook.md").read_text()
    assert all({"summary", "runbook"} <= rule["annotations"].keys() for rule in ALERTS.values())
    listed = re.findall(r"^\| `(Plumbline\w+)` \| (\w+) \|", runbook, re.MULTILINE)
    assert dict(listed) == {name: rule["labels"]["severity"] for name, rule in ALERTS.items()}
