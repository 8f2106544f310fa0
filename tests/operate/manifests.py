"""Renders what is in deploy/ with the real tools. A test that lacks one of them is skipped."""

import os
import shutil
import subprocess
from base64 import b64decode
from pathlib import Path

import pytest
import yaml

from servers import MODEL

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/plumbline"

REQUIRED = {"image": "plumbline:0", "engine.image": "engine:0", "model.source": MODEL}
ROLLOUT = {
    "monitoring.enabled": True,
    "rollout.enabled": True,
    "rollout.prometheus": "http://prometheus:9090",
}
VARIANTS = {
    "default": {},
    "trtllm": {
        "engine.kind": "trtllm",
        "engine.args": ["--tp_size=2"],
        "engine.backend": {"logprobs": True, "tolerance": 1, "sampling": {"top_k": 20}},
        "fallback.url": "http://vllm-fallback:8000",
        "replicas": None,
    },
    "alone": {"replicas": 1, "fallback.enabled": False, "maxSurge": 0, "maxUnavailable": "50%"},
    "reference": {"reference.enabled": True, "model.tokenSecret": "hub", "tokensSecret": "mine"},
    "rollout": ROLLOUT,
    "everything": ROLLOUT
    | {
        "reference.enabled": True,
        "reference.args": ["--gpu-memory=70GiB", "--gpu-share=0.5"],
        "model.revision": "v2",
        "model.precision": "8bit",
        "model.volume": {"persistentVolumeClaim": {"claimName": "models"}},
        "engine.apiKeySecret": "clients",
        "engine.env": [{"name": "VLLM_LOGGING_LEVEL", "value": "WARNING"}],
        "sidecar.env": [{"name": "SPARE", "value": "a-key"}],
        "config.mode": "guard",
        "config.guard": {"retry_burst": 64, "retry_budget": 1, "max_hold": "1s"},
        "config.backends": [
            {"url": "https://spare", "role": "fallback", "probe_key": {"env": "SPARE"}}
        ],
        "config.rules": [
            {"name": "OCR", "when": 'images > 0 && headers["a"] == "b"', "shadow": {"sample": 0.2}}
        ],
        "monitoring.labels": {"release": "prometheus"},
        "pod.labels": {"team": "search"},
        "pod.spec": {"nodeSelector": {"gpu": "h100"}},
        "imagePullSecrets": [{"name": "pull"}],
        "volumes": [{"name": "templates", "configMap": {"name": "templates"}}],
        "volumeMounts": [{"name": "templates", "mountPath": "/templates"}],
    },
}


def tool(name):
    """A program's path, from `install_kubernetes_tools` in .ci/setup or else from PATH."""
    cache = Path(os.environ.get("PLUMBLINE_CACHE") or Path.home() / ".cache/plumbline-dev")
    path = shutil.which(name, path=cache / "kubernetes/bin") or shutil.which(name)
    return path or pytest.skip(f"needs {name}")


def run(name, *args, check=True, **options):
    done = subprocess.run(
        [tool(name), *args], capture_output=True, text=True, timeout=300, **options
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def helm(*args, values, check=True):
    """`values` has dotted keys. They arrive as a values file, where every number is a float."""
    tree = {}
    for path, value in (REQUIRED | values).items():
        *tables, key = path.split(".")
        table = tree
        for name in tables:
            table = table.setdefault(name, {})
        table[key] = value
    return run("helm", *args, "--values=-", input=yaml.safe_dump(tree), check=check)


def chart(values, release="llm", source=CHART):
    return Manifests(helm("template", release, source, "--namespace=models", values=values).stdout)


def kustomized(folder=DEPLOY / "kustomize/example"):
    return Manifests(run("kubectl", "kustomize", folder).stdout)


def named(entries, name):
    [entry] = [entry for entry in entries if entry["name"] == name]
    return entry


class Manifests:
    def __init__(self, text):
        self.objects = [entry for entry in yaml.safe_load_all(text) if entry]

    def all(self, *kinds):
        return [entry for entry in self.objects if entry["kind"] in kinds]

    def get(self, kind, name):
        [entry] = [entry for entry in self.all(kind) if entry["metadata"]["name"] == name]
        return entry

    def pods(self):
        """Every pod template, the analysis Job's included."""
        owners = [entry["spec"] for entry in self.all("Deployment", "Rollout")]
        for template in self.all("AnalysisTemplate"):
            providers = [metric["provider"] for metric in template["spec"]["metrics"]]
            owners += [provider["job"]["spec"] for provider in providers if "job" in provider]
        return [owner["template"] for owner in owners]

    def pod(self, container="plumbline"):
        """The template of the pod that has this container."""
        [pod] = [pod for pod in self.pods() if container in containers(pod)]
        return pod

    def config(self):
        [data] = [c["data"] for c in self.all("ConfigMap") if "plumbline.toml" in c["data"]]
        return data["plumbline.toml"]

    def environment(self, container):
        """What the kubelet would set. A Secret that isn't among these holds made-up text."""
        secrets = {entry["metadata"]["name"]: entry["data"] for entry in self.all("Secret")}
        variables = {}
        for entry in container.get("env", []):
            if "value" in entry:
                variables[entry["name"]] = entry["value"]
                continue
            source = entry["valueFrom"]["secretKeyRef"]
            data = secrets.get(source["name"])
            value = b64decode(data[source["key"]]).decode() if data else source["name"] * 8
            variables[entry["name"]] = value
        return variables


def containers(pod):
    spec = pod["spec"]
    return {entry["name"]: entry for entry in spec.get("initContainers", []) + spec["containers"]}
