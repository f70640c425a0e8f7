"""A release and the current program interoperate in both roles, and their streams survive a
transport failure. tests/roce/test_release.py covers rdma."""
import pytest

from harness import Load, allocate_address, break_shared_memory, wait_until
from harness.certificates import CertificateAuthority, write_secret
from harness.grpc_load import GrpcLoad
from harness.grpc_service import GrpcServer


@pytest.fixture(params=["secret", "certificates"])
def credentials(request, tmp_path):
    if request.param == "secret":
        return {"secret_file": write_secret(tmp_path / "secret")}
    return CertificateAuthority(tmp_path, "ca").issue("proxy", "proxy.example")


def reset_tcp_connection(proxies, round_number):
    proxies.fault_proxy.reset_connections()
    wait_until(lambda: proxies.ingress.get_links()[0]["resumes"] == round_number, "a resume")


def break_shm_and_wait_for_return(proxies, round_number):
    break_shared_memory(proxies.ingress)
    for proxy in (proxies.ingress, proxies.egress):
        proxy.wait_for_links(failovers=round_number, returns=round_number)


@pytest.mark.parametrize("released_side", ["ingress", "egress"])
@pytest.mark.parametrize("protocol", ["tcp", "grpc"])
@pytest.mark.parametrize(
    "transport, transport_list, inject_fault",
    [("tcp", "tcp", reset_tcp_connection), ("shm", "shm, tcp", break_shm_and_wait_for_return)],
    ids=["on_tcp", "on_shm"],
)
def test_streams_survive_transport_failure(
    make_mixed_pair,
    start_server,
    fault_proxy,
    close_at_teardown,
    credentials,
    released_side,
    protocol,
    transport,
    transport_list,
    inject_fault,
):
    proxies = make_mixed_pair(
        released_side,
        close_at_teardown(GrpcServer(allocate_address())) if protocol == "grpc" else start_server(),
        transport_list,
        route={"protocol": protocol},
        both={**credentials, "rekey_after": "64K"},
        via=fault_proxy,
    )
    proxies.wait_until_up(transport)
    with (GrpcLoad if protocol == "grpc" else Load)(proxies.address) as load:
        for round_number in (1, 2):
            inject_fault(proxies, round_number)
            proxies.wait_until_up(transport)
            load.wait_for_progress()
    proxies.assert_resets({})
    if transport == "tcp":
        (link,) = proxies.ingress.get_links()
        assert link["encrypted"] and link["rekeys"] > 0
