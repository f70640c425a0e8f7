"""Rate limits, and the client's address in the PROXY protocol header."""
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import (
    Load,
    allocate_address,
    assert_echoes,
    read_all,
    read_exactly,
    require_program,
    wait_until_listening,
)

RATE = 1 << 20
BURST = 1 << 19


# The benchmark measures the accuracy of the rate, and test_base.c tests the arithmetic.
@pytest.mark.parametrize("section", ["route", "service"])
@pytest.mark.parametrize("upload", [True, False], ids=["up", "down"])
def test_rate_limit_throttles_all_streams_without_loss(
    make_pair, start_listener, workers, section, upload
):
    proxies = make_pair(
        start_listener(), "shm", workers, **{section: {"rate_limit": RATE, "rate_burst": BURST}}
    )
    streams = [proxies.open_stream()[:: 1 if upload else -1] for _ in range(4)]
    stream_bytes = (RATE + BURST) // 4
    start_time = time.monotonic()
    with ThreadPoolExecutor(4) as pool:
        for writer, _ in streams:
            pool.submit(writer.sendall, b"x" * stream_bytes)
        assert all(
            read_exactly(reader, stream_bytes) == b"x" * stream_bytes for _, reader in streams
        )
    assert time.monotonic() - start_time >= 0.95


def test_rate_limit_delays_no_other_route_and_reload_removes_it(make_pair, start_server):
    proxies = make_pair(start_server(), route={"rate_limit": 100})
    unlimited_address = allocate_address()
    proxies.ingress.config["route unlimited"] = {
        "listen": unlimited_address,
        "peer": proxies.egress.listen,
        "service": "app",
    }
    proxies.ingress.reload()
    slow = threading.Thread(target=assert_echoes, args=[proxies.connect(), bytes(50000)])
    slow.start()
    with Load(unlimited_address) as load:
        load.wait_for_progress(20)
    assert slow.is_alive()
    del proxies.ingress.config["route app"]["rate_limit"]
    proxies.ingress.reload()
    slow.join()


@pytest.fixture
def haproxy(tmp_path):
    """An HAProxy that requires a PROXY header and responds with the addresses in it."""
    address = allocate_address()
    (tmp_path / "haproxy.cfg").write_text(
        f"""
        frontend only
            mode http
            timeout client 30s
            bind {address} accept-proxy
            http-request return status 200 content-type text/plain lf-string "%ci %cp %fi %fp"
    """.rstrip()
        + "\n"
    )
    with subprocess.Popen(
        [require_program("haproxy"), "-db", "-f", tmp_path / "haproxy.cfg"]
    ) as server:
        wait_until_listening(address)
        yield address
        server.kill()


@pytest.mark.parametrize("host", ["127.0.0.9", "[::1]"])
def test_haproxy_receives_client_address(make_pair, haproxy, host):
    proxies = make_pair(
        haproxy, route={"listen": allocate_address(host)}, service={"proxy_protocol": "on"}
    )
    client = proxies.connect()
    client.sendall(b"GET / HTTP/1.0\r\n\r\n")
    expected = "%s %d %s %d" % (*client.getsockname()[:2], *client.getpeername()[:2])
    assert read_all(client).decode().endswith("\r\n\r\n" + expected)


@pytest.mark.parametrize("client_host", ["127.0.0.1", "[::1]", "unix"])
def test_remote_client_never_appears_as_loopback(
    private_netns, make_pair, haproxy, tmp_path, client_host
):
    proxies = make_pair(
        haproxy,
        both={"allow_unauthenticated": "on"},
        egress={"listen": allocate_address("192.0.2.1")},
        route={
            "listen": f"unix:{tmp_path}/app"
            if client_host == "unix"
            else allocate_address(client_host)
        },
        service={"proxy_protocol": "on"},
    )
    client = proxies.connect()
    client.sendall(b"GET / HTTP/1.0\r\n\r\n")
    assert b"\r\n\r\n192.0.2.1 " in read_all(client)


def test_haproxy_receives_address_of_each_http2_client(make_pair, haproxy):
    proxies = make_pair(haproxy, route={"protocol": "http2"}, service={"proxy_protocol": "on"})
    addresses = [
        subprocess.run(
            [require_program("nghttp"), f"http://{proxies.address}/"],
            timeout=30,
            capture_output=True,
            text=True,
        ).stdout.split()
        for _ in range(2)
    ]
    assert addresses[0][2:] == addresses[1][2:] == proxies.address.split(":")
    assert addresses[0][1] != addresses[1][1]
