"""A single-node Kubernetes cluster. tests/cluster/run prepares its files and network namespace."""
import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

from guest import Guest
from harness import wait_until
from host import open_local_host
from kernel import fetch_kernel

API_IP, NODE_IP = "192.0.2.1", "192.0.2.2"
FILES = Path(os.environ.get("CLUSTER", "."))
MODULES = ["virtio_blk", "crc32c_generic", "ext4", "bridge", "veth", "nft_nat", "nft_chain_nat"]

# Go's spinning threads, preemption signals and garbage collection are slow under emulation.
GO_ENV_PREFIX = "env GOMAXPROCS=1 GOGC=400 GODEBUG=asyncpreemptoff=1"

# Records have a TTL of 30 s, as in most clusters. All other names return NXDOMAIN.
COREFILE = """
cluster.local {
    kubernetes {
        kubeconfig admin.conf lab
        ttl 30
    }
    cache 30
}
. {
    template ANY ANY {
        rcode NXDOMAIN
    }
}
"""


def create_certificates(local_host):
    local_host.run(
        f"""cd {local_host.directory}
        new="openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256"
        $new -subj /CN=ca -keyout ca.key -out ca.crt
        issue() {{ $new -CA ca.crt -CAkey ca.key -keyout $1.key -out $1.crt -subj $2 \
            -addext basicConstraints=CA:false -addext subjectAltName=IP:{API_IP}; }}
        issue api /CN=api
        issue admin /O=system:masters/CN=admin
        issue node /O=system:nodes/CN=system:node:node
        openssl genrsa -out accounts.key"""
    )
    for user in ("admin", "node"):
        path = f"{local_host.directory}/{user}"
        local_host.write(
            f"{user}.conf",
            json.dumps(
                {
                    "apiVersion": "v1",
                    "kind": "Config",
                    "current-context": "lab",
                    "clusters": [
                        {
                            "name": "lab",
                            "cluster": {
                                "server": f"https://{API_IP}:6443",
                                "certificate-authority": f"{local_host.directory}/ca.crt",
                            },
                        }
                    ],
                    "users": [
                        {
                            "name": user,
                            "user": {
                                "client-certificate": f"{path}.crt",
                                "client-key": f"{path}.key",
                            },
                        }
                    ],
                    "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": user}}],
                }
            ),
        )


def start_control_plane(local_host):
    def start_component(program, arguments):
        local_host.start(f"env -C {local_host.directory} {program} {arguments}", f"{program}.log")

    start_component("etcd", "--data-dir etcd --unsafe-no-fsync")
    start_component(
        "kube-apiserver",
        f"""--etcd-servers http://127.0.0.1:2379 --bind-address {API_IP} \
        --advertise-address {API_IP} --tls-cert-file api.crt --tls-private-key-file api.key \
        --client-ca-file ca.crt --authorization-mode Node,RBAC --service-account-issuer lab \
        --service-account-key-file accounts.key --service-account-signing-key-file accounts.key \
        --service-cluster-ip-range 203.0.113.0/24 --kubelet-preferred-address-types InternalIP \
        --kubelet-client-certificate admin.crt --kubelet-client-key admin.key \
        --feature-gates MutatingAdmissionPolicy=true \
        --runtime-config admissionregistration.k8s.io/v1beta1=true""",
    )
    wait_until(
        lambda: subprocess.run(
            ["kubectl", "get", "--raw", "/readyz"], capture_output=True
        ).returncode
        == 0,
        "the API server",
        interval=1,
    )
    common = "--kubeconfig admin.conf --leader-elect=false --secure-port 0"
    start_component(
        "kube-controller-manager",
        f"{common} --root-ca-file ca.crt --service-account-private-key-file accounts.key",
    )
    start_component("kube-scheduler", common)
    local_host.write("Corefile", COREFILE)
    start_component("coredns", "-conf Corefile")


def start_node(node, local_host):
    tools = FILES / "tools/usr"
    node.run(
        f"""
        mount --make-rshared /; mount -t cgroup2 none /sys/fs/cgroup
        mkdir -p /dev/pts /etc/cni/net.d; mount -t devpts none /dev/pts
        mount /dev/vda /var/lib; mount -t tmpfs none /var/log
        cp {tools}/bin/containerd* {tools}/bin/ctr {tools}/sbin/runc /usr/bin
        rm -f /etc/resolv.conf /etc/machine-id; touch /etc/resolv.conf
        echo 0123456789abcdef0123456789abcdef >/etc/machine-id
        rdma link add rxe0 type rxe netdev eth0; chmod 666 /dev/infiniband/uverbs0""",
        300,
    )
    network = node.write(
        "pods.conflist",
        json.dumps(
            {
                "cniVersion": "0.4.0",
                "name": "pods",
                "plugins": [
                    {
                        "type": "bridge",
                        "isGateway": True,
                        "ipam": {
                            "type": "host-local",
                            "subnet": "198.51.100.0/24",
                            "routes": [{"dst": "0.0.0.0/0"}],
                        },
                    }
                ],
            }
        ),
    )
    node.run(f"cp {network} /etc/cni/net.d")
    node.start(
        f"{GO_ENV_PREFIX} prlimit --memlock=8388608 containerd -c "
        + node.write(
            "containerd.toml",
            f"""
        version = 2
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "localhost/redis:test"
        cni.bin_dir = "{tools}/lib/cni"
    """,
        ),
        "containerd.log",
    )
    wait_until(
        lambda: node.run_unchecked("test -S /run/containerd/containerd.sock")[0] == 0, "containerd"
    )
    for image in ("sidelane", "release", "redis"):
        node.run(f"ctr -n k8s.io images import {FILES}/{image}.tar", 300)

    settings = node.write(
        "kubelet.json",
        json.dumps(
            {
                "apiVersion": "kubelet.config.k8s.io/v1beta1",
                "kind": "KubeletConfiguration",
                "cgroupDriver": "cgroupfs",
                "makeIPTablesUtilChains": False,
                "localStorageCapacityIsolation": False,
                "clusterDNS": [API_IP],
                "clusterDomain": "cluster.local",
                "authorization": {"mode": "AlwaysAllow"},
                "authentication": {
                    "x509": {"clientCAFile": f"{local_host.directory}/ca.crt"},
                    "webhook": {"enabled": False},
                },
            }
        ),
    )
    node.start(
        f"{GO_ENV_PREFIX} {shutil.which('kubelet')} --config {settings} --node-ip {NODE_IP} "
        f"--kubeconfig {local_host.directory}/node.conf --housekeeping-interval 1m",
        "kubelet.log",
    )
    wait_until(
        lambda: node.run_unchecked("test -S /var/lib/kubelet/device-plugins/kubelet.sock")[0] == 0,
        "the kubelet",
    )
    node.start(f"python3 {Path(__file__).with_name('device_plugin.py')}", "plugin.log")


@contextlib.contextmanager
def run_control_plane():
    """Runs the control plane locally, points KUBECONFIG at it, and yields the local Host."""
    with open_local_host() as local_host:
        os.environ["KUBECONFIG"] = f"{local_host.directory}/admin.conf"
        local_host.run(
            f"""ip link set lo up; ip tuntap add tap0 mode tap
            ip addr add {API_IP}/24 dev tap0; ip link set tap0 up
            ip route add 198.51.100.0/24 via {NODE_IP}"""
        )
        create_certificates(local_host)
        start_control_plane(local_host)
        yield local_host


@contextlib.contextmanager
def run_node(local_host):
    """Yields the guest. Pod addresses are routable from this machine, but ClusterIPs are not."""
    disk = f"{local_host.directory}/disk"
    local_host.run(f"truncate -s 4G {disk}; mke2fs -q -t ext4 {disk}")
    options = f"""-smp 2 -m 4096 -drive file={disk},format=raw,if=virtio
        -netdev tap,id=n,ifname=tap0,script=no,downscript=no
        -device virtio-net-pci,netdev=n,romfile="""
    with contextlib.ExitStack() as stack:
        guest = Guest(
            stack, fetch_kernel(), Path(local_host.directory, "node"), MODULES, options.split()
        )
        host = guest.wait_until_booted(NODE_IP)
        start_node(host, local_host)
        yield host
        print(host.read("kubelet.log")[-3000:])
