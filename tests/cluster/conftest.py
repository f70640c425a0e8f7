import itertools
import os

import pytest

import cluster
from harness import skip_or_fail
from kube import Namespace, run_kubectl, wait_until_in_cluster

NAMESPACE_NUMBERS = itertools.count(1)


@pytest.fixture(scope="session")
def control_plane():
    if "CLUSTER" not in os.environ:
        skip_or_fail("CLUSTER is not set; use tests/cluster/run")
    with cluster.run_control_plane() as local_host:
        yield local_host


@pytest.fixture(scope="session")
def node(control_plane):
    with cluster.run_node(control_plane) as host:
        device_query = "jsonpath={.items[*].status.allocatable.rdma/hca}"
        wait_until_in_cluster(
            lambda: run_kubectl("get", "nodes", "-o", device_query).strip("0"), "the node's device"
        )
        yield host


@pytest.fixture
def make_namespace(control_plane, close_at_teardown):
    """make_namespace(level="restricted") returns a Namespace with that level of Pod Security."""
    return lambda level="restricted": close_at_teardown(
        Namespace(f"test-{next(NAMESPACE_NUMBERS)}", level)
    )


@pytest.fixture
def namespace(make_namespace):
    return make_namespace()
