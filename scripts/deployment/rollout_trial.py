"""Installs the chart on a real kubelet, changes it under load, and tries its main options."""

import base64
import json
import os
import shutil
import socket
import subprocess
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import boto3
import httpx
import numpy as np
from node import NODE_ADDRESS, make_network, start_node
from steady_load import FLOWER, SteadyLoad, grpc_caller, rest_caller

from corkage_client import Client
from harness.control_plane import CHART, NAMESPACE, ControlPlane, output_of
from harness.server import ROOT, wait_until

WORK = Path(os.environ["WORK"])
SERVICE = f"corkage.{NAMESPACE}.svc.cluster.local"
HEADLESS = f"corkage-headless.{NAMESPACE}.svc.cluster.local"
IMAGE = {"repository": "localhost/corkage", "tag": "1"}
IRIS = "/usr/share/corkage/examples/iris.onnx"
# The upgrade turns this on, so that clients meet both a pod that stops under them and connections that are renewed.
RENEW_CONNECTIONS = "--grpc_channel_arguments=grpc.max_connection_age_ms=7000"


def config_of(**models):
    return {"model_config_list": [{"config": {"name": name, **settings}} for name, settings in models.items()]}


def deploy(cluster, values, wait=True):
    waiting = ["--wait", "--timeout=180s"] if wait else []
    cluster.helm("upgrade", "--install", "corkage", CHART, "-f", "-", *waiting, input=json.dumps(values))


def pods(cluster):
    return cluster.get("pods", "-l", "app.kubernetes.io/component=server")["items"]


def identities(cluster):
    return {(pod["metadata"]["uid"], pod["status"]["containerStatuses"][0]["restartCount"]) for pod in pods(cluster)}


def settle(cluster, replicas):
    """Waits until only that many pods exist, all ready, and returns their addresses."""
    cluster.kubectl("rollout", "status", "deployment/corkage", "--timeout=180s")
    for pod in pods(cluster):
        if "deletionTimestamp" in pod["metadata"]:
            cluster.kubectl("wait", "--for=delete", f"pod/{pod['metadata']['name']}", "--timeout=60s")
    addresses = [pod["status"]["podIP"] for pod in pods(cluster)]
    assert len(addresses) == replicas
    return addresses


def answers(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).status_code == 200


def helm_test(cluster):
    assert cluster.helm("test", "corkage", "--logs").count(" is ready") == 2


def serve_the_example(cluster):
    began = time.monotonic()
    cluster.helm("install", "corkage", CHART, "--wait", "--set-json", f"image={json.dumps(IMAGE)}")
    print(f"ok  helm install with only the image, ready after {time.monotonic() - began:.0f} s")
    helm_test(cluster)
    print("ok  helm test")
    (address,) = [each["ip"] for each in pods(cluster)[0]["status"]["podIPs"] if ":" in each["ip"]]
    wait_until(lambda: answers(f"http://[{address}]:8001/v2/health/ready"), "the probe port on IPv6")
    for url in (f"http://[{address}]:8000", f"grpc://[{address}]:9000"):
        with Client(url) as client:
            assert client.infer("iris", [FLOWER])["species"].tolist() == [b"setosa"]
    print("ok  the probe port and both protocols on the pod's IPv6 address")


def change_under_load(cluster):
    """Returns the failures."""
    values = {"image": IMAGE, "replicaCount": 2}
    deploy(cluster, values)
    settle(cluster, 2)
    wait_until(lambda: len(socket.gethostbyname_ex(HEADLESS)[2]) == 2, "both pods in the DNS")

    def leave_alone():
        wait_until(lambda: load.waiting() > 5000, "a baseline")

    def change_config():
        before, addresses = identities(cluster), settle(cluster, 2)
        values["config"] = config_of(iris={"base_path": IRIS, "dynamic_batching": {}}, added={"base_path": IRIS})
        deploy(cluster, values)
        for address in addresses:
            with Client(f"http://{address}:8000") as client:
                client.wait_until_ready("added", timeout=180)
                wait_until(lambda: "dynamic_batching" in client.model_config("iris"), "the new settings")
        assert identities(cluster) == before

    def upgrade():
        before = identities(cluster)
        values.update(image=IMAGE | {"tag": "2"}, extraArgs=[RENEW_CONNECTIONS])
        deploy(cluster, values)
        settle(cluster, 2)
        assert not identities(cluster) & before

    def delete_pod():
        before = identities(cluster)
        cluster.kubectl("delete", "pod", pods(cluster)[0]["metadata"]["name"])
        settle(cluster, 2)
        assert len(identities(cluster) & before) == 1

    def upgrade_badly():
        before = identities(cluster)
        broken = {"extraArgs": [RENEW_CONNECTIONS, "--config_path=/bad/config.json"]}
        broken["extraVolumes"] = [{"name": "bad", "configMap": {"name": "bad"}}]
        broken["extraVolumeMounts"] = [{"name": "bad", "mountPath": "/bad"}]
        missing = json.dumps(config_of(iris={"base_path": "/nowhere"}))
        cluster.kubectl("create", "configmap", "bad", f"--from-literal=config.json={missing}")
        deploy(cluster, values | broken, wait=False)
        assert not cluster.succeeds("rollout", "status", "deployment/corkage", "--timeout=20s")
        (new,) = [pod for pod in pods(cluster) if (pod["metadata"]["uid"], 0) not in before]
        assert "Not ready until these load: iris" in cluster.kubectl("logs", new["metadata"]["name"])
        cluster.helm("rollback", "corkage", "--wait")
        settle(cluster, 2)
        assert identities(cluster) == before

    steps = {
        "No change": leave_alone,
        "Config change": change_config,
        "Rolling upgrade": upgrade,
        "Pod deletion": delete_pod,
        "Bad upgrade and rollback": upgrade_badly,
    }
    callers = [
        *(("REST, kept alive", rest_caller(SERVICE, keep_alive=True)) for _ in range(3)),
        ("REST, new connections", rest_caller(SERVICE, keep_alive=False)),
        *(("gRPC, Service", grpc_caller(SERVICE, "pick_first")) for _ in range(2)),
        *(("gRPC, headless", grpc_caller(HEADLESS, "round_robin")) for _ in range(2)),
    ]
    failures = Counter()
    print("| Step | Seconds | REST requests | gRPC requests | Failed | p99, ms | Slowest, ms |")
    with SteadyLoad(callers) as load:
        for name, step in steps.items():
            began = time.monotonic()
            step()
            outcomes, seconds = load.take(), time.monotonic() - began
            assert {each.client for each in outcomes} == {client for client, _ in callers}
            counts = Counter(each.client[:4] for each in outcomes)
            failed = [(name, each.client, each.failure) for each in outcomes if each.failure]
            p99, slowest = np.percentile([each.seconds * 1000 for each in outcomes], [99, 100])
            row = (seconds, counts["REST"], counts["gRPC"], len(failed), p99, slowest)
            print(f"| {name} | {' | '.join(f'{figure:,.0f}' for figure in row)} |")
            failures.update(failed)
    failures.update(("The end", each.client, each.failure) for each in load.take() if each.failure)
    return failures


def create_certificate_secret(cluster, name):
    """Each certificate is its own authority, so the server's and the clients' cannot stand in for each other."""
    certificate, key = cluster.folder / f"{name}.crt", cluster.folder / f"{name}.key"
    names = f"subjectAltName=DNS:corkage.{NAMESPACE}.svc"
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={name}", "-addext", names]
    output_of("openssl", *request, "-out", certificate, "-keyout", key)
    entries = {"tls.crt": certificate, "tls.key": key, "ca.crt": certificate}
    cluster.kubectl("create", "secret", "generic", name, *(f"--from-file={k}={v}" for k, v in entries.items()))


def scrape_as_the_monitor_says(cluster, address):
    """A real Prometheus, set up from the ServiceMonitor in the way that its operator would."""

    def file_of(reference):
        path = cluster.folder / f"scrape-{reference['name']}-{reference['key']}"
        path.write_bytes(base64.b64decode(cluster.get("secret", reference["name"])["data"][reference["key"]]))
        return str(path)

    (endpoint,) = cluster.get("servicemonitor", "corkage")["spec"]["endpoints"]
    (port,) = [each for each in cluster.get("service", "corkage")["spec"]["ports"] if each["name"] == endpoint["port"]]
    tls = endpoint["tlsConfig"]
    server = {"server_name": tls["serverName"], "ca_file": file_of(tls["ca"]["secret"])}
    mutual = server | {"cert_file": file_of(tls["cert"]["secret"]), "key_file": file_of(tls["keySecret"])}
    key = {"credentials_file": file_of(endpoint["authorization"]["credentials"])}
    target = {"scheme": endpoint["scheme"], "metrics_path": endpoint["path"], "scrape_interval": "1s"}
    target["static_configs"] = [{"targets": [f"{address}:{port['port']}"]}]
    jobs = [
        target | {"job_name": "monitor", "tls_config": mutual, "authorization": key},
        target | {"job_name": "no key", "tls_config": mutual},
        target | {"job_name": "no certificate", "tls_config": server, "authorization": key},
    ]
    config = cluster.folder / "prometheus.json"
    config.write_text(json.dumps({"scrape_configs": jobs}))
    flags = [f"--config.file={config}", "--storage.tsdb.path=/run/prometheus", "--web.listen-address=127.0.0.1:9090"]
    cluster.start("prometheus", *flags)
    wait_until(lambda: answers("http://127.0.0.1:9090/-/ready"), "Prometheus")

    def by_job(query):
        found = httpx.get("http://127.0.0.1:9090/api/v1/query", params={"query": query}, trust_env=False).json()
        return {each["metric"]["job"]: each["value"][1] for each in found["data"]["result"]}

    wait_until(lambda: len(by_job("up")) == len(jobs), "the scrapes")
    assert by_job("up") == {"monitor": "1", "no key": "0", "no certificate": "0"}
    assert by_job("corkage_model_ready") == {"monitor": "1"}


def guard_with_a_key_and_mutual_tls(cluster):
    cluster.kubectl("create", "secret", "generic", "key", "--from-literal=api-key=for-the-trial")
    for name in ("server", "clients"):
        create_certificate_secret(cluster, name)
    values = {"apiKey": {"secretName": "key"}, "tls": {"secretName": "server", "clientSecretName": "clients"}}
    deploy(cluster, values | {"image": IMAGE, "drainSeconds": 0, "serviceMonitor": {"enabled": True}})
    (address,) = settle(cluster, 1)
    helm_test(cluster)
    scrape_as_the_monitor_says(cluster, address)
    print("ok  a key and mutual TLS: probes, helm test and a scrape; no scrape without either")


def serves(cluster, name, values):
    deploy(cluster, {"image": IMAGE, "drainSeconds": 0} | values)
    (address,) = settle(cluster, 1)
    with Client(f"grpc://{address}:9000") as client:
        return client.infer(name, [FLOWER])["species"].tolist() == [b"setosa"]


def serve_from_a_bucket(cluster):
    endpoint, user, password = f"http://{NODE_ADDRESS}:9100", "trial", "for-the-trial"
    quiet = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
    flags = [cluster.folder / "s3", "--certs-dir=/run/minio", f"--address={NODE_ADDRESS}:9100"]
    cluster.start("minio", "server", *flags, MINIO_ROOT_USER=user, MINIO_ROOT_PASSWORD=password, **quiet)
    wait_until(lambda: answers(f"{endpoint}/minio/health/cluster"), "MinIO")
    s3 = boto3.client("s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id=user, aws_secret_access_key=password)
    s3.create_bucket(Bucket="models")
    s3.upload_file(ROOT / "examples/iris.onnx", "models", "iris/1/model.onnx")
    variables = {"AWS_ACCESS_KEY_ID": user, "AWS_SECRET_ACCESS_KEY": password, "S3_ENDPOINT": endpoint}
    cluster.kubectl("create", "secret", "generic", "s3", *(f"--from-literal={k}={v}" for k, v in variables.items()))
    config = config_of(stored={"base_path": "s3://models/iris"})
    assert serves(cluster, "stored", {"config": config, "envFrom": [{"secretRef": {"name": "s3"}}]})
    print("ok  a model from a MinIO bucket")


def serve_from_a_volume(cluster):
    folder = Path("/run/models")
    (folder / "mounted/1").mkdir(parents=True)
    shutil.copy(ROOT / "examples/iris.onnx", folder / "mounted/1")
    size, modes = {"storage": "1Gi"}, {"accessModes": ["ReadOnlyMany"]}
    specs = {
        "PersistentVolume": {"capacity": size, "hostPath": {"path": str(folder)}},
        "PersistentVolumeClaim": {"resources": {"requests": size}, "volumeName": "models"},
    }
    for kind, spec in specs.items():
        manifest = {"apiVersion": "v1", "kind": kind, "metadata": {"name": "models"}, "spec": spec | modes}
        cluster.kubectl("create", "-f", "-", input=json.dumps(manifest))
    volume = {"persistentVolumeClaim": {"claimName": "models"}}
    assert serves(cluster, "mounted", {"modelsVolume": volume, "podSecurityContext": {"runAsUser": 1000660000}})
    print("ok  a model from a volume claim, as another user")
    (folder / "broken.onnx").write_text("not a model")
    with Client(f"http://{settle(cluster, 1)[0]}:8000") as client:
        wait_until(lambda: any(status.reason for status in client.status()), "the broken model")
    tested = subprocess.run(["helm", "test", "corkage", "--logs"], env=cluster.environment, capture_output=True)
    assert tested.returncode and "broken" in cluster.kubectl("logs", "corkage-test")
    print("ok  helm test fails while a model is broken")


def main():
    make_network()
    folder = WORK / "cluster"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    with ControlPlane(folder) as cluster:
        start_node(cluster, WORK / "images.tar")
        try:
            serve_the_example(cluster)
            failures = change_under_load(cluster)
            for (step, client, failure), count in failures.items():
                print(f"FAILED {count} times: {step}; {client}; {failure}")
            guard_with_a_key_and_mutual_tls(cluster)
            serve_from_a_bucket(cluster)
            serve_from_a_volume(cluster)
        finally:
            (folder / "events.log").write_text(cluster.kubectl("get", "events"))
            shutil.copytree("/var/log/pods", folder / "pods")
            print(f"The logs are in {folder}")
    return int(bool(failures))


if __name__ == "__main__":
    raise SystemExit(main())
