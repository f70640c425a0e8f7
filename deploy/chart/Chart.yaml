apiVersion: v2
name: sidelane
description: A sidecar that carries unmodified TCP and gRPC services over RDMA
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.29.0-0"  # native sidecars
