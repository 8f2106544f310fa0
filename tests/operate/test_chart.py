"""The Helm chart, the Kustomize component and the Compose files, as their own tools render them."""

import json
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml
from manifests import (
    CHART,
    DEPLOY,
    ROLLOUT,
    ROOT,
    VARIANTS,
    chart,
    containers,
    helm,
    kustomized,
    named,
    run,
)


def assert_valid(plumbline, config, variables):
    done = subprocess.run(
        [plumbline, "config", "check", "-"],
        input=config,
        env=variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def assert_parses(plumbline, args):
    """Arguments are read in order, so a bad one is refused before `--help` is seen."""
    done = subprocess.run([plumbline, *args, "--help"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_chart_lints_and_plumbline_takes_its_config_and_flags(plumbline, variant):
    helm("lint", "--strict", CHART, values=VARIANTS[variant])
    rendered = chart(VARIANTS[variant])

    sidecar = containers(rendered.pod())["plumbline"]
    assert_valid(plumbline, rendered.config(), rendered.environment(sidecar))
    for pod in rendered.pods():
        for name, container in containers(pod).items():
            if name != "engine":
                assert_parses(plumbline, container["args"])


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_service_leads_to_one_workload_and_a_port_that_it_has(variant):
    rendered = chart(VARIANTS[variant])

    for service in rendered.all("Service"):
        selector = service["spec"]["selector"]
        if track := selector.pop("plumbline/track", None):
            canary = rendered.get("Rollout", "llm")["spec"]["strategy"]["canary"]
            assert canary[f"{track}Metadata"]["labels"] == {"plumbline/track": track}
        [pod] = [p for p in rendered.pods() if selector.items() <= p["metadata"]["labels"].items()]
        ports = [port["containerPort"] for c in containers(pod).values() for port in c["ports"]]
        assert service["spec"]["ports"][0]["targetPort"] in ports


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"image": ""}, "/image"),
        ({"model.source": ""}, "/model/source"),
        ({"engine.kind": "sglang"}, "'vllm', 'trtllm'"),
        ({"replica": 3}, "replica"),
        ({"config.mode": "gaurd"}, "/config/mode"),
        ({"config.listen": "0.0.0.0:1"}, "/config/listen"),
        ({"engine.kind": "trtllm", "engine.apiKeySecret": "key"}, "for vLLM only"),
        (ROLLOUT | {"rollout.prometheus": ""}, "needs rollout.prometheus"),
        (ROLLOUT | {"monitoring.enabled": False}, "needs monitoring.enabled"),
        (ROLLOUT | {"rollout.minStepMinutes": 60}, "must be above"),
    ],
)
def test_a_wrong_value_is_refused_by_name(values, complaint):
    done = helm("template", "llm", CHART, values=values, check=False)

    assert done.returncode != 0 and complaint in done.stderr


def test_the_config_starts_in_observe_and_loads_no_weights():
    for rendered in (chart({}), kustomized()):
        config = tomllib.loads(rendered.config())
        assert (config["mode"], config["shadow"]["sample"]) == ("observe", 0)


def test_values_reach_the_config_unchanged():
    kwargs = {"a.b": 'q"\\ <&>\n\t{{ x }}, é 😀', "top": 32, "x": 0.5, "list": [{"k": [False]}, {}]}

    config = tomllib.loads(chart({"config.model.template_kwargs": kwargs}).config())

    assert json.dumps(config["model"]["template_kwargs"], sort_keys=True) == json.dumps(
        kwargs, sort_keys=True
    )


def test_settings_restart_no_pod_and_a_new_model_leaves_old_pods_their_config():
    before = chart({})
    retuned = chart({"config.mode": "guard", "reference.enabled": True, "fallback.enabled": False})
    remodelled = chart({"model.revision": "v2", "reference.enabled": True})

    assert retuned.config() != before.config() and retuned.pod() == before.pod()
    assert "subPath" not in json.dumps(before.pod()), "such a mount is never updated"
    [old], [new] = retuned.all("ConfigMap"), remodelled.all("ConfigMap")
    assert old["metadata"]["name"] != new["metadata"]["name"]
    references = {tomllib.loads(r.config())["shadow"]["url"] for r in (retuned, remodelled)}
    assert len(references) == 2


@pytest.mark.parametrize("values", [{}, ROLLOUT, {"tokensSecret": "mine"}])
def test_every_sidecar_gets_the_pools_token_from_one_secret_and_no_engine_does(values):
    rendered = chart(values)
    sidecar, engine = containers(rendered.pod()).values()

    variable = tomllib.loads(rendered.config())["pool_token"]["env"]
    source = named(sidecar["env"], variable)["valueFrom"]["secretKeyRef"]
    assert source == {"name": values.get("tokensSecret", "llm-tokens"), "key": "pool"}
    assert len(rendered.environment(sidecar)[variable]) >= 32
    assert variable not in rendered.environment(engine)


def test_the_pod_outlasts_its_drain():
    for rendered in (chart({"drainSeconds": 305}), kustomized()):
        shutdown = tomllib.loads(rendered.config())["shutdown"]
        seconds = sum(int(time[:-1]) * {"s": 1, "m": 60}[time[-1]] for time in shutdown.values())
        assert rendered.pod()["spec"]["terminationGracePeriodSeconds"] == seconds + 30


def test_a_packaged_chart_has_the_repositorys_dashboards_and_alerts(tmp_path):
    run("helm", "package", CHART, "--destination", tmp_path)
    [package] = tmp_path.iterdir()

    rendered = chart({"monitoring.enabled": True}, source=package)

    alerts = yaml.safe_load((ROOT / "dashboards/alerts.yml").read_text())
    assert rendered.get("PrometheusRule", "llm")["spec"] == alerts
    for name in ("overview.json", "canary.json"):
        shipped = rendered.get("ConfigMap", "llm-dashboards")["data"][f"plumbline-{name}"]
        assert json.loads(shipped) == json.loads((ROOT / "dashboards" / name).read_text())
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
    assert package.name == f"plumbline-{version}.tgz"


def test_the_component_and_the_chart_run_the_sidecar_alike(plumbline):
    patched = kustomized()
    ours, theirs = containers(chart({}).pod()), containers(patched.pod())

    for key in ours["plumbline"].keys() - {"image", "env", "ports", "volumeMounts"}:
        assert theirs["plumbline"][key] == ours["plumbline"][key]
    assert theirs["vllm"]["lifecycle"] == ours["engine"]["lifecycle"]
    assert theirs["vllm"]["args"][-1] == "--port=8001"
    assert theirs["plumbline"]["image"] == "my-registry/plumbline:0.1.0"
    assert {entry["kind"] for entry in patched.objects} == {"ConfigMap", "Deployment"}
    assert_valid(plumbline, patched.config(), patched.environment(theirs["plumbline"]))


def test_the_component_keeps_what_a_deployment_had_and_leaves_others_alone(tmp_path):
    folder = shutil.copytree(DEPLOY / "kustomize", tmp_path / "kustomize") / "example"
    text = (folder / "deployment.yaml").read_text()
    engine, other = yaml.safe_load(text), yaml.safe_load(text)
    other["metadata"] = {"name": "other"}
    spec, hook = engine["spec"]["template"]["spec"], {"exec": {"command": ["true"]}}
    spec["containers"][0]["lifecycle"] = {"postStart": hook, "preStop": hook}
    spec["initContainers"] = [{"name": "download", "image": "download"}]
    spec["volumes"] = [{"name": "models", "emptyDir": {}}]
    (folder / "deployment.yaml").write_text(yaml.safe_dump_all([engine, other]))

    patched = kustomized(folder)

    assert patched.get("Deployment", "other") == other
    assert containers(patched.pod())["vllm"]["lifecycle"] == {
        "postStart": hook,
        "preStop": {"httpGet": {"path": "/drained", "port": 9090}},
    }
    assert containers(patched.pod()).keys() == {"plumbline", "download", "vllm"}
    assert named(patched.pod()["spec"]["volumes"], "models") == spec["volumes"][0]


@pytest.mark.parametrize("files", [["compose.yaml"], ["compose.yaml", "no-gpu.yaml"]])
def test_compose_names_files_that_exist_and_publishes_only_on_loopback(plumbline, files):
    flags = [f"--file={DEPLOY / 'compose' / file}" for file in files]
    services = json.loads(run("docker-compose", *flags, "config", "--format=json").stdout)[
        "services"
    ]

    for service in services.values():
        assert {port["host_ip"] for port in service.get("ports", [])} <= {"127.0.0.1"}
        for volume in service["volumes"]:
            assert volume["type"] != "bind" or Path(volume["source"]).exists()
        if build := service.get("build"):
            assert Path(build["context"], build["dockerfile"]).is_file()
            assert_parses(plumbline, (service.get("entrypoint") or [""])[1:] + service["command"])
    assert ("devices" in json.dumps(services["engine"])) == (len(files) == 1)
    assert_valid(plumbline, (DEPLOY / "compose/plumbline/plumbline.toml").read_text(), {})


def test_prometheus_takes_the_config_that_compose_gives_it(tmp_path):
    shutil.copy(DEPLOY / "compose/prometheus.yml", tmp_path)
    shutil.copy(ROOT / "dashboards/alerts.yml", tmp_path)

    assert "1 rule files" in run("promtool", "check", "config", tmp_path / "prometheus.yml").stdout


def test_every_listener_takes_both_ip_families_unless_told_otherwise():
    values = {"reference.enabled": True}

    assert "0.0.0.0" not in str(chart(values))
    assert "::" not in str(chart(values | {"bindAddress": "0.0.0.0"}))
