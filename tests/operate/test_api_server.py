"""The manifests before a real kube-apiserver. There is no kubelet, so no pod runs."""

import json
import os
import secrets
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml
from manifests import CHART, VARIANTS, chart, containers, helm, kustomized, run, tool

from servers import reserved_port, running

CUSTOM = ("PodMonitor", "PrometheusRule", "Rollout", "AnalysisTemplate")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The flags that lead kubectl and Helm to it."""
    folder = tmp_path_factory.mktemp("cluster")
    etcd, api_server, token = tool("etcd"), tool("kube-apiserver"), secrets.token_hex()
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "key", "2048")
    with ExitStack() as stack:
        store, peers, port = (stack.enter_context(reserved_port()) for _ in range(3))
        store, peers = f"http://127.0.0.1:{store}", f"http://127.0.0.1:{peers}"
        etcd_flags = {
            "data-dir": folder / "etcd",
            "listen-client-urls": store,
            "advertise-client-urls": store,
            "listen-peer-urls": peers,
        }
        api_flags = {
            "etcd-servers": store,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": port,
            "endpoint-reconciler-type": "none",
            "cert-dir": folder,
            "token-auth-file": folder / "tokens",
            "service-account-key-file": folder / "key",
            "service-account-signing-key-file": folder / "key",
            "service-account-issuer": "test",
            "service-cluster-ip-range": "10.96.0.0/24",
            # No controller makes the default account.
            "disable-admission-plugins": "ServiceAccount",
        }
        for program, flags in ((etcd, etcd_flags), (api_server, api_flags)):
            command = [program, *(f"--{name}={value}" for name, value in flags.items())]
            server = stack.enter_context(running(command))
            stack.callback(server.kill)
        address = {
            "server": f"https://127.0.0.1:{port}",
            "certificate-authority": str(folder / "apiserver.crt"),
        }
        config = {
            "clusters": [{"name": "test", "cluster": address}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "config").write_text(yaml.safe_dump(config))
        flags = [f"--kubeconfig={folder / 'config'}", "--namespace=models"]
        ready = ["kubectl", *flags, f"--cache-dir={folder}", "get", "--raw=/readyz"]
        server.wait_for(lambda: run(*ready, check=False).returncode == 0)
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": "models", "labels": labels}
        create(flags, [{"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}])
        yield flags


def create(cluster, objects, *flags, check=True):
    text = yaml.safe_dump_all(objects)
    return run("kubectl", *cluster, "create", "--filename=-", *flags, input=text, check=check)


def as_pod(template, leaving_out=()):
    kept = [entry for entry in template["spec"]["containers"] if entry["name"] not in leaving_out]
    spec = template["spec"] | {"containers": kept}
    if not kept:
        context = containers(template)["plumbline"]["securityContext"]
        spec["containers"] = [{"name": "stand-in", "image": "any", "securityContext": context}]
    metadata = template["metadata"] | {"generateName": "pod-"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


@pytest.mark.parametrize("variant", [*VARIANTS, "kustomize"])
def test_the_objects_are_valid_and_our_containers_pass_as_restricted(cluster, variant):
    rendered = kustomized() if variant == "kustomize" else chart(VARIANTS[variant])
    objects = [entry for entry in rendered.objects if entry["kind"] not in CUSTOM]
    objects += [as_pod(pod, leaving_out=("engine", "vllm")) for pod in rendered.pods()]
    # Argo would make these from what its own objects hold.
    for rollout in rendered.all("Rollout"):
        spec = {key: rollout["spec"][key] for key in ("selector", "template")}
        objects.append(rollout | {"apiVersion": "apps/v1", "kind": "ReplicaSet", "spec": spec})
        check = rendered.get("AnalysisTemplate", "llm-check")
        spec = check["spec"]["metrics"][0]["provider"]["job"]["spec"]
        objects.append(check | {"apiVersion": "batch/v1", "kind": "Job", "spec": spec})

    done = create(cluster, objects, "--dry-run=server")

    assert done.stdout.count("created") == len(objects)


def test_only_the_engine_keeps_the_pod_from_being_restricted(cluster):
    context = containers(chart({}).pod())["plumbline"]["securityContext"]

    as_root = create(cluster, [as_pod(chart({}).pod())], "--dry-run=server", check=False)

    assert as_root.returncode != 0 and 'container "engine"' in as_root.stderr
    assert '"plumbline"' not in as_root.stderr
    create(cluster, [as_pod(chart({"engine.securityContext": context}).pod())], "--dry-run=server")


def test_the_longest_release_name_gives_valid_names(cluster):
    for length in (44, 53):
        rendered = chart(VARIANTS["everything"], release="a" * length)
        create(cluster, rendered.all("Service", "ConfigMap", "Secret"), "--dry-run=server")


def test_an_upgrade_keeps_the_tokens_and_restarts_pods_only_for_a_new_model(cluster):
    def upgrade(values):
        helm("upgrade", "--install", "live", CHART, *cluster, values=values)
        kinds = ["deployment,configmap,secret", "--selector=app.kubernetes.io/component=engine"]
        listed = json.loads(run("kubectl", *cluster, "get", *kinds, "--output=json").stdout)
        deployment, *configs, secret = listed["items"]
        modes = sorted('mode = "guard"' in config["data"]["plumbline.toml"] for config in configs)
        return deployment["metadata"]["generation"], modes, secret["data"]

    *first, tokens = upgrade({})

    assert first == [1, [False]]
    assert upgrade({"config.mode": "guard", "reference.enabled": True}) == (1, [True], tokens)
    assert upgrade({"model.source": "other/model"}) == (2, [False, True], tokens)

    run("helm", "rollback", "live", *cluster)


@pytest.mark.skipif(
    not os.environ.get("PLUMBLINE_CRDS"),
    reason="needs PLUMBLINE_CRDS, a folder with Argo Rollouts' and the Prometheus Operator's CRDs",
)
def test_the_custom_objects_meet_their_upstream_definitions(cluster):
    folder = Path(os.environ["PLUMBLINE_CRDS"])
    run("kubectl", *cluster, "create", "--filename", folder)
    run("kubectl", *cluster, "wait", "--for=condition=Established", "crd", "--all")

    for variant in ("rollout", "everything"):
        objects = chart(VARIANTS[variant]).all(*CUSTOM)
        assert {entry["kind"] for entry in objects} == set(CUSTOM)
        create(cluster, objects, "--dry-run=server")
