"""The configurations that a run measures for each workload."""
from configurations import RELEASED
from thresholds import RING_THRESHOLDS
from workloads import WORKLOADS

Matrix = dict[str, list[str]]

DEFAULT = ["direct", "rings", "sidelane"]
ENCRYPTED = [*DEFAULT, "rings-tcp-encrypted"]
ONE_END = ["rings-client", "rings-backend"]
TCP_REFERENCES = ["haproxy", "haproxy-splice", "nginx"]
HTTP2_REFERENCES = ["haproxy", "nghttpx"]
SOCKET_VARIANTS = ["sidelane-tcp", "sidelane-tcp-encrypted", "sidelane-2-workers"]
POLLING = ["rings-yield", "sidelane-adaptive", "sidelane-spin"]

LOOPBACK: Matrix = {
    "redis-get": [*ENCRYPTED, *ONE_END, "haproxy", "nginx"],
    "redis-set": [*ENCRYPTED, "haproxy"],
    "memcached": [*DEFAULT, "haproxy"],
    "requests": [*ENCRYPTED, *ONE_END, "library-only", *SOCKET_VARIANTS, *POLLING, *TCP_REFERENCES],
    "nginx": [*DEFAULT, "rings-backend", "haproxy"],
    "pgbench": [*DEFAULT, "rings-client", "haproxy"],
    "grpc-small": [*ENCRYPTED, *HTTP2_REFERENCES],
    "grpc-one": [*DEFAULT, "haproxy"],
    "grpc-16k": DEFAULT,
    "grpc-1m": ENCRYPTED,  # calls of this size fail through HAProxy 2.6
    "grpc-16m": DEFAULT,
    "grpc-stream": DEFAULT,
    "grpc-traced": DEFAULT,
    "grpc-tls": DEFAULT,
    "http2": [*DEFAULT, *HTTP2_REFERENCES],
    "http2-wide": DEFAULT,
    "grpc": [*DEFAULT, "haproxy"],
    "bulk": [*ENCRYPTED, *SOCKET_VARIANTS, *TCP_REFERENCES],
    "latency": [*DEFAULT, *POLLING, *TCP_REFERENCES],
    "connects": [*DEFAULT, "library-only", *TCP_REFERENCES],
    "mixed": [*DEFAULT, *TCP_REFERENCES],
    "idle": ["sidelane", "haproxy", "nginx"],
    "many-connections": ["sidelane"],
    "limit": ["sidelane"],
}
SOFT_ROCE: Matrix = {
    "requests": ["sidelane", "sidelane-encrypted"],
    "bulk": ["ib_send_bw", "rings", "sidelane", "sidelane-send-only", "sidelane-encrypted"],
}
CONTENDED: Matrix = {
    workload: ["direct", "rings", "release-rings"]
    for workload in ("redis-get", "requests", "pgbench", "grpc-small", "grpc-one", "latency")
}
BY_TOPOLOGY: dict[str, Matrix] = {
    "loopback": LOOPBACK,
    "pods": {
        workload: ENCRYPTED
        if workload in ("redis-get", "requests", "bulk")
        else ["direct", "rings", "rings-tcp-encrypted"]
        for workload, configs in LOOPBACK.items()
        if "direct" in configs
    },
    "busy": CONTENDED,
    "quota": CONTENDED,
    "roce": SOFT_ROCE,
    "remote": {
        workload: configs + SOFT_ROCE.get(workload, []) for workload, configs in LOOPBACK.items()
    },
}

THRESHOLDS: Matrix = {
    workload: [
        name
        for threshold in RING_THRESHOLDS
        if threshold.workload == workload
        for name in threshold.configs
    ]
    for workload in WORKLOADS
}
THRESHOLDS["http2"] += ["release-rings"]
THRESHOLDS["mixed"] += ["rings", "direct"]
RELEASE: Matrix = {
    workload: [*RELEASED, *RELEASED.values()]
    if workload in ("requests", "bulk")
    else ["release", "sidelane", *["release-rings", "rings"] * ("rings" in LOOPBACK[workload])]
    for workload in WORKLOADS
}
