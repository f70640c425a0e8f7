"""A release and the current program interoperate on rdma, in both roles and across a failover."""
import pytest

from harness import ROOT
from harness.certificates import CertificateAuthority
from host import wait_until

GRPC_COMMAND = f"python3 {ROOT}/tests/harness/grpc_service.py"
GRPC_ROUTE = 7101


@pytest.mark.parametrize("released_side", ["ingress", "egress"])
@pytest.mark.parametrize("credentials", ["secret", "certificates"])
def test_tcp_and_grpc_survive_failover(
    release, guests, grpc_backend, start_roce_pair, tmp_path, released_side, credentials
):
    client = guests[0]
    guests[released_side == "egress"].run(f"install {release.program} /run")
    issued = CertificateAuthority(tmp_path, "ca").issue("proxy", "proxy.example")
    files = {key: path.read_text() for key, path in issued.items()}
    pair = start_roce_pair(
        transport="rdma, tcp",
        credentials=files if credentials == "certificates" else None,
        programs={released_side: release.program.name},
        grpc=(GRPC_ROUTE, grpc_backend),
    )
    name = f"calls-{release.name}-{released_side}-{credentials}"
    client_pid = client.start(
        f"{GRPC_COMMAND} call 127.0.0.1:{GRPC_ROUTE} {client.directory}/{name}.stop", name
    )

    def wait_for_traffic_on_both_routes():
        pair.wait_for_progress(20000)
        pair.wait_for_progress(1000, route=1)

    wait_until(lambda: "all call types passed" in client.read(name), "the calls")
    with pair.run_load():
        wait_for_traffic_on_both_routes()
        for state, transport in (("down", "tcp"), ("up", "rdma")):
            client.run(f"ip link set eth1 {state}")
            pair.wait_for_transport(transport)
            wait_for_traffic_on_both_routes()
        client.write(f"{name}.stop", "")
        assert client.stop(client_pid, 0) == 0, client.read(name)
    for proxy in pair.proxies:
        assert proxy.sum_link_counter("failovers") >= 1 and proxy.sum_link_counter("returns") >= 1
        assert proxy.sum_link_counter("work_requests") > 0
