"""Makes a control plane into a one-node cluster: controllers, containerd, a kubelet, kube-proxy and CoreDNS."""

import json
import os
from pathlib import Path

from harness.control_plane import SERVICE_NETWORK, output_of
from harness.server import wait_until

NODE_ADDRESS = "10.244.0.1"

CONTAINERD = """\
version = 2
root = "{folder}/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
restrict_oom_score_adj = true
cni = {{bin_dir = "/usr/lib/cni", conf_dir = "{folder}/cni"}}
"""
COREDNS = """\
cluster.local {{
  bind {address}
  kubernetes cluster.local {{
    kubeconfig {kubeconfig} test
  }}
}}
"""
POD_NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [
        {
            "type": "bridge",
            "bridge": "cni0",
            "isGateway": True,
            "ipam": {
                "type": "host-local",
                "ranges": [[{"subnet": "10.244.0.0/24"}], [{"subnet": "fd00:10:244::/64"}]],
                "routes": [{"dst": SERVICE_NETWORK}],
            },
        }
    ],
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": "127.0.0.1",
    "healthzPort": 0,
    "oomScoreAdj": 0,
    "maxOpenFiles": 20000,
    "resolvConf": "",
    "clusterDNS": [NODE_ADDRESS],
    "clusterDomain": "cluster.local",
    "volumePluginDir": "/run/volume-plugins",
    "makeIPTablesUtilChains": False,
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"nodefs.available": "100Mi"},
    # Its port exists only in the trial's own network.
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
}


def make_network():
    """Comes first, and fails anywhere but in a new network namespace."""
    links = [link["ifname"] for link in json.loads(output_of("ip", "-json", "link", "show", "up")) if link]
    assert links == ["lo"] and os.getppid() == 1, "run this through scripts/try-deployment"
    # A bridge without an address of its own takes one from its pods, which changes as they come and go.
    output_of("ip", "link", "add", "cni0", "address", "02:00:00:00:00:01", "type", "bridge")
    output_of("ip", "address", "add", f"{NODE_ADDRESS}/24", "dev", "cni0")
    output_of("ip", "link", "set", "cni0", "up")
    output_of("ip", "route", "add", SERVICE_NETWORK, "dev", "cni0")
    resolver = Path("/run/resolv.conf")
    resolver.write_text(f"nameserver {NODE_ADDRESS}\n")
    output_of("mount", "--bind", resolver, "/etc/resolv.conf")


def start_node(cluster, images):
    folder, config = cluster.folder, f"--kubeconfig={cluster.kubeconfig}"
    (folder / "cni").mkdir()
    (folder / "cni/10.conflist").write_text(json.dumps(POD_NETWORK))
    (folder / "containerd.toml").write_text(CONTAINERD.format(folder=folder))
    (folder / "kubelet.json").write_text(json.dumps(KUBELET))
    (folder / "Corefile").write_text(COREDNS.format(address=NODE_ADDRESS, kubeconfig=cluster.kubeconfig))

    alone = [config, "--secure-port=0", "--leader-elect=false"]
    cluster.start("kube-controller-manager", *alone, "--flex-volume-plugin-dir=/run/volume-plugins")
    cluster.start("kube-scheduler", *alone)
    cluster.start("coredns", "-conf", folder / "Corefile")
    cluster.start("containerd", "-c", folder / "containerd.toml")
    wait_until(Path("/run/containerd/containerd.sock").exists, "containerd")
    output_of("ctr", "-n", "k8s.io", "images", "import", images)
    named = [config, "--hostname-override=localhost"]
    cluster.start("kubelet", *named, f"--config={folder / 'kubelet.json'}", f"--node-ip={NODE_ADDRESS}")
    cluster.kubectl("wait", "--for=create", "node/localhost", "--timeout=60s")
    cluster.kubectl("wait", "--for=condition=Ready", "node/localhost", "--timeout=60s")
    # Zeros leave the machine's connection tracking as it is.
    untouched = [
        f"--conntrack-{key}=0" for key in ("max-per-core", "tcp-timeout-established", "tcp-timeout-close-wait")
    ]
    cluster.start("kube-proxy", *named, *untouched, "--cluster-cidr=10.244.0.0/24")
