"""A real etcd and Kubernetes API server on loopback, with kubectl and helm aimed at them."""

import json
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from harness.certificates import make_certificate
from harness.server import ROOT, free_ports, wait_until

CHART = ROOT / "helm/corkage"
NAMESPACE = "models"
SERVICE_NETWORK = "10.96.0.0/24"


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)} on the PATH")


def output_of(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command}:\n{result.stdout}{result.stderr}"
    return result.stdout


class ControlPlane(ExitStack):
    """Its namespace enforces the "restricted" profile. Leaving it ends every program that it has started."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.kubeconfig = folder, folder / "kubeconfig"
        self.environment = os.environ | {
            "KUBECONFIG": str(self.kubeconfig),
            "KUBECACHEDIR": str(folder / "kubectl-cache"),
        }

    def __enter__(self):
        try:
            self._start_servers()
            self.kubectl("create", "namespace", NAMESPACE)
            levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
            self.kubectl("label", "namespace", NAMESPACE, *levels)
            self.kubectl("apply", "-f", Path(__file__).with_name("service_monitor_crd.yaml"))
            wait_until(lambda: self.succeeds("get", "servicemonitors"), "the ServiceMonitor type")
        except BaseException:
            self.close()
            raise
        return self

    def _start_servers(self):
        client_port, peer_port, api_port = free_ports(3)
        etcd, token = f"http://127.0.0.1:{client_port}", secrets.token_hex(16)
        certificate, key = make_certificate(self.folder / "api")
        (self.folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        self.start(
            "etcd",
            f"--data-dir={self.folder / 'etcd'}",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls=http://127.0.0.1:{peer_port}",
        )
        server = self.start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={api_port}",
            "--endpoint-reconciler-type=none",
            f"--tls-cert-file={certificate}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={self.folder / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            f"--service-cluster-ip-range={SERVICE_NETWORK}",
            "--service-account-issuer=test",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
        )
        cluster = {"server": f"https://127.0.0.1:{api_port}", "certificate-authority": str(certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": NAMESPACE}}],
            "current-context": "test",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))

        def is_ready():
            assert server.poll() is None, (self.folder / "kube-apiserver.log").read_text()
            return self.succeeds("get", "--raw", "/readyz")

        wait_until(is_ready, "the API server")

    def start(self, program, *arguments, **variables):
        with (self.folder / f"{program}.log").open("w") as log:
            process = subprocess.Popen(
                [program, *map(str, arguments)], stdout=log, stderr=log, env=self.environment | variables
            )
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def succeeds(self, *arguments):
        return subprocess.run(["kubectl", *arguments], capture_output=True, env=self.environment).returncode == 0

    def kubectl(self, *arguments, **options):
        return output_of("kubectl", *arguments, env=self.environment, **options)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "-o", "json"))

    def helm(self, *arguments, **options):
        return output_of("helm", *arguments, env=self.environment, **options)

    def validate(self, objects):
        """`helm lint` and Helm's dry run accept a misspelt field and a breach of the profile. This accepts neither."""
        strictly = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
        return self.kubectl("create", *strictly, "-f", "-", input="\n".join(map(json.dumps, objects)))
