"""The chart, rendered by Helm and judged by a real API server. scripts/try-deployment runs its pods."""

import json
import shutil

import httpx
import pytest
import yaml

import corkage
from corkage_client import Client
from harness.control_plane import CHART, NAMESPACE, ControlPlane, output_of, require
from harness.generative import chat, tiny
from harness.mock_hub import mock_hub
from harness.server import ROOT, Server, free_ports

SECURED = {"apiKey": {"secretName": "key"}, "tls": {"secretName": "server", "clientSecretName": "clients"}}
MONITORED = {"serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}}}
BUCKET = {"model_config_list": [{"config": {"name": "m", "base_path": "s3://models/m"}}]}
FROM_THE_HUB = {
    "hub": {"model": "org/chat", "ggufFilename": "chat.gguf", "tokenSecretName": "hub"},
    "cacheVolume": {"persistentVolumeClaim": {"claimName": "cache"}},
}
ON_LINUX = {
    "nodeSelectorTerms": [{"matchExpressions": [{"key": "kubernetes.io/os", "operator": "In", "values": ["linux"]}]}]
}
ALWAYS = ["Deployment", "Pod", "Service", "Service"]
USUAL = ["ConfigMap", "PodDisruptionBudget"]

# Values, and the kinds that they give besides those that are always there.
COMBINATIONS = {
    "only the image": ({}, USUAL),
    "a volume": (
        {
            "modelsVolume": {"persistentVolumeClaim": {"claimName": "models"}},
            "cacheVolume": {"persistentVolumeClaim": {"claimName": "cache"}},
            "podDisruptionBudget": {"enabled": False},
        },
        [],
    ),
    "a bucket and the hub": (
        {
            "config": BUCKET,
            "envFrom": [{"secretRef": {"name": "s3"}}],
            "env": [{"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}],
            "extraVolumes": [{"name": "gcs", "secret": {"secretName": "gcs"}}],
            "extraVolumeMounts": [{"name": "gcs", "mountPath": "/etc/gcs"}],
            "serviceAccountName": "reader",
            "imagePullSecrets": [{"name": "registry"}],
        },
        USUAL,
    ),
    "a model from the hub": (
        FROM_THE_HUB | {"env": [{"name": "HF_XET_HIGH_PERFORMANCE", "value": "1"}]},
        ["PodDisruptionBudget"],
    ),
    "TLS": ({"tls": {"secretName": "server"}} | MONITORED, [*USUAL, "ServiceMonitor"]),
    "a key and mutual TLS": (SECURED | MONITORED, [*USUAL, "ServiceMonitor"]),
    "a GPU": (
        {
            "resources": {"limits": {"gpu.intel.com/i915": 1}},
            "podSecurityContext": {"supplementalGroups": [110]},
            "rollingUpdate": {"maxSurge": 0, "maxUnavailable": "50%"},
            "nodeSelector": {"intel.feature.node.kubernetes.io/gpu": "true"},
            "tolerations": [{"key": "gpu", "operator": "Exists"}],
            "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": ON_LINUX}},
        },
        USUAL,
    ),
    "a user that the cluster picks": (
        {"podSecurityContext": {"runAsUser": None, "runAsGroup": None, "fsGroup": None}},
        USUAL,
    ),
    "scaled by CPU": ({"autoscaling": {"enabled": True}}, [*USUAL, "HorizontalPodAutoscaler"]),
    "scaled by queue depth": (
        {"autoscaling": {"enabled": True, "targetCPUPercent": 0, "targetQueueDepth": 8}},
        [*USUAL, "HorizontalPodAutoscaler"],
    ),
    "exposed": (
        {
            "service": {"type": "LoadBalancer", "annotations": {"internal": "true"}},
            "ingress": {
                "className": "nginx",
                "rest": {"host": "*.example.com"},
                "grpc": {"host": "grpc.example.com", "tlsSecretName": "edge", "annotations": {"protocol": "GRPC"}},
            },
            "networkPolicy": {"enabled": True, "from": [{"namespaceSelector": {"matchLabels": {"team": "a"}}}]},
        },
        [*USUAL, "Ingress", "Ingress", "NetworkPolicy"],
    ),
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    require("helm", "kubectl", "kube-apiserver", "etcd")
    with ControlPlane(tmp_path_factory.mktemp("cluster")) as started:
        for account in ("default", "reader"):
            started.kubectl("create", "serviceaccount", account)
        yield started


def render(values, release="demo"):
    require("helm")
    text = json.dumps({"image": {"repository": "corkage"}} | values)
    manifest = output_of("helm", "template", release, CHART, "-n", NAMESPACE, "-f", "-", input=text)
    return [each for each in yaml.safe_load_all(manifest) if each]


def only(objects, kind):
    (found,) = [each for each in objects if each["kind"] == kind]
    return found


def pod_of(objects):
    return only(objects, "Deployment")["spec"]["template"]


@pytest.mark.slow
@pytest.mark.parametrize("name", COMBINATIONS)
def test_the_api_server_accepts(cluster, name):
    values, kinds = COMBINATIONS[name]
    objects = render(values)
    assert sorted(each["kind"] for each in objects) == sorted(ALWAYS + kinds)
    assert cluster.validate(objects).count("created") == len(objects)


@pytest.mark.slow
def test_the_api_server_refuses_a_misspelt_field_and_a_breach_of_the_profile(cluster):
    with pytest.raises(AssertionError, match=r"unknown field.*limitz"):
        cluster.validate(render({"resources": {"limitz": {}}}))
    with pytest.raises(AssertionError, match="would violate PodSecurity"):
        cluster.validate([only(render({"podSecurityContext": {"runAsNonRoot": False}}), "Deployment")])
    monitor = only(render(MONITORED), "ServiceMonitor")
    monitor["spec"]["endpoints"][0]["tlsconfig"] = {}
    with pytest.raises(AssertionError, match=r"unknown field.*tlsconfig"):
        cluster.validate([monitor])


@pytest.mark.slow
@pytest.mark.parametrize("release", ["123", "true", "a.b", "x" * 53])
def test_any_release_name_and_text_that_looks_like_something_else(cluster, release):
    odd = "a: b # {{ .Values }} \"c\" 'd'\n- é\\"
    config = {"model_config_list": [{"config": {"name": odd, "base_path": "1e3", "max_queue_size": 10_000_000}}]}
    values = {
        "config": config,
        "extraArgs": ["--allowed_origins", "*", "null", odd],
        "apiKey": {"secretName": "123"},
        "tls": {"secretName": "true", "clientSecretName": "1e3"},
        "podAnnotations": {"note": odd},
        "podLabels": {"on": "no", "app.kubernetes.io/component": "not the selector"},
        "ingress": {"className": "null", "rest": {"host": "yes", "tlsSecretName": "0x10"}},
        "networkPolicy": {"enabled": True},
    }
    objects = render(values | MONITORED, release)
    cluster.validate(objects)
    assert json.dumps(json.loads(only(objects, "ConfigMap")["data"]["config.json"]), sort_keys=True) == json.dumps(
        config, sort_keys=True
    )
    assert pod_of(objects)["spec"]["containers"][0]["args"][-4:] == values["extraArgs"]
    assert pod_of(objects)["metadata"]["annotations"] == {"note": odd}


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"image": {}}, "set image.repository"),
        ({"replicas": 2}, "replicas"),
        ({"tls": {"secret": "x"}}, "secret"),
        ({"image": {"repository": "corkage", "tag": 1.10}}, "tag"),
        (FROM_THE_HUB | {"config": BUCKET}, "hub.model cannot be combined"),
        ({"drainSeconds": -1}, "drainSeconds"),
        ({"config": {"models": []}}, "model_config_list"),
        ({"tls": {"clientSecretName": "clients"}}, "needs tls.secretName"),
        ({"autoscaling": {"enabled": True, "targetCPUPercent": 0}}, "autoscaling needs"),
    ],
)
def test_wrong_values_are_refused(values, complaint):
    with pytest.raises(AssertionError, match=f"(?s)\n *Error: .*{complaint}"):
        render(values)


def test_a_change_of_config_leaves_the_pods_alone():
    assert pod_of(render({"config": BUCKET})) == pod_of(render({}))


def test_the_grace_period_covers_the_drain_and_accepted_requests():
    pod = pod_of(render({"drainSeconds": 100}))["spec"]
    assert "--drain_seconds=100" in pod["containers"][0]["args"]
    assert pod["terminationGracePeriodSeconds"] > 100 + 25


def test_the_autoscaler_alone_sets_the_replicas():
    assert "replicas" not in only(render({"autoscaling": {"enabled": True}}), "Deployment")["spec"]


def test_selectors_pick_each_pod_once():
    objects = render(MONITORED)
    services = [each for each in objects if each["kind"] == "Service"]
    for selector in (service["spec"]["selector"].items() for service in services):
        assert selector <= pod_of(objects)["metadata"]["labels"].items()
        assert not selector <= only(objects, "Pod")["metadata"]["labels"].items()
    scraped = only(objects, "ServiceMonitor")["spec"]["selector"]["matchLabels"].items()
    assert sum(scraped <= service["metadata"]["labels"].items() for service in services) == 1


def without_ports(flags):
    return [flag for flag in flags if not flag.partition("=")[0].endswith("port")]


@pytest.mark.parametrize("config", [{}, {"monitoring": {"metrics": {"enable": True}}, "model_config_list": []}])
def test_a_server_runs_with_the_charts_flags_and_config(tmp_path, config):
    objects = render({"config": config, "drainSeconds": 0})
    (tmp_path / "config").mkdir()
    text = only(objects, "ConfigMap")["data"]["config.json"]
    (tmp_path / "config/config.json").write_text(text.replace("/usr/share/corkage", str(ROOT)))
    flags = without_ports(pod_of(objects)["spec"]["containers"][0]["args"])
    with Server(
        *(each.replace("/etc/corkage", str(tmp_path)).replace("/opt", str(tmp_path)) for each in flags)
    ) as server:
        assert list(server.get("/v1/config")) == ([] if config else ["iris"])
        assert server.http.get("/metrics").status_code == 200


def test_a_model_from_the_hub_is_fetched_into_the_cache_volume_once(tmp_path):
    (container,) = pod_of(render(FROM_THE_HUB | {"drainSeconds": 0}))["spec"]["containers"]
    assert container["env"] == [{"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}]
    flags = [each.replace("/opt", str(tmp_path)) for each in without_ports(container["args"])]
    with mock_hub(tmp_path / "hub") as hub:
        (hub.root / "org/chat").mkdir(parents=True)
        shutil.copy(tiny("language.gguf"), hub.root / "org/chat/chat.gguf")
        for _ in range(2):
            with Server(*flags, env=hub.environment) as server:
                assert chat(server, "org/chat", max_tokens=1).status_code == 200
        assert hub.downloads == ["chat.gguf"]
    assert (tmp_path / "cache/models/org/chat/chat.gguf").is_file()


@pytest.mark.parametrize("transport", ["grpcio", "h2"])
def test_a_pod_answers_on_both_families_of_address(transport):
    """Loopback stands in for each wildcard."""
    flags = [flag for flag in pod_of(render({}))["spec"]["containers"][0]["args"] if "bind_address" in flag]
    flags = [flag.replace("0.0.0.0", "127.0.0.1").replace("::", "::1") for flag in flags]
    (probes,) = free_ports(1)
    flags += ["--config_path", ROOT / "config.json", "--probe_port", probes, "--grpc_transport", transport]
    with Server(*flags, binds_itself=True) as server:
        for host in ("127.0.0.1", "[::1]"):
            assert httpx.get(f"http://{host}:{probes}/v2/health/ready", trust_env=False).status_code == 200
            for url in (f"http://{host}:{server.rest_port}", f"grpc://{host}:{server.grpc_port}"):
                with Client(url) as client:
                    assert client.is_ready("iris")


def test_a_server_runs_with_the_flags_of_the_kserve_runtime(tmp_path):
    (container,) = yaml.safe_load((ROOT / "examples/kserve/serving-runtime.yaml").read_text())["spec"]["containers"]
    shutil.copy(ROOT / "examples/iris.onnx", tmp_path)
    flags = [each.replace("{{.Name}}", "iris").replace("/mnt/models", str(tmp_path)) for each in container["args"]]
    with Server(*without_ports(flags), "--drain_seconds=0") as server:
        assert server.states("iris") == {1: "AVAILABLE"}


def test_the_chart_has_the_servers_version():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == corkage.__version__
