"""Two Soft-RoCE guests, booted once, and unprivileged proxy pairs that run across them."""
import contextlib
import itertools
import json
import os
import signal
import subprocess

import pytest
from _pytest.runner import runtestprotocol

from harness import PLAIN_SIDELANE, ROOT, render_ini, skip_or_fail
from harness.rings import LIBRARY
from host import HostError, wait_until
from lab import (
    RDMA_MTU,
    UNPRIVILEGED_PREFIX,
    boot_two_guests,
    get_device_counter,
    switch_to_iwarp,
    switch_to_roce,
)

PLAIN_LIBRARY = PLAIN_SIDELANE.with_name(LIBRARY.name)
TRAFFIC_COMMAND = f"python3 {ROOT}/tests/roce/traffic.py"
GRPC_COMMAND = f"python3 {ROOT}/tests/harness/grpc_service.py"
GRPC_PORT = 50052
ECHO_PORT, ROUTE_PORT, ADMIN = 7000, 7100, "127.0.0.1:9471"
SECRET = "0123456789abcdef0123456789abcdef"
RETRIES_AFTER_PANIC = 2
SWITCH_TO = {"roce": switch_to_roce, "iwarp": switch_to_iwarp}

_file_numbers = itertools.count()


class Lab:
    """Boots the guests once, and again only after a kernel panic."""

    def __init__(self):
        self._stack = contextlib.ExitStack()
        self._guests = ()
        self._server_ports = set()
        self._fabric = "roce"

    def get_guests(self, fabric="roce"):
        if not self._guests:
            try:
                self._guests = self._stack.enter_context(
                    boot_two_guests([PLAIN_SIDELANE, PLAIN_LIBRARY])
                )
            except (HostError, FileNotFoundError) as error:
                skip_or_fail(f"no Soft-RoCE guests: {error}")
            self.start_server(f"{TRAFFIC_COMMAND} serve {ECHO_PORT}", ECHO_PORT)
        if fabric != self._fabric:
            try:
                for guest in self._guests:
                    SWITCH_TO[fabric](guest)
            except HostError as error:
                self.close()
                skip_or_fail(f"the guests cannot switch to {fabric}: {error}")
            self._fabric = fabric
        return self._guests

    def start_server(self, command, port):
        """Starts a server on the second guest, once for all tests."""
        if port not in self._server_ports:
            self._guests[1].start(command, f"server{port}.log")
            self._guests[1].wait_until_listening(port)
            self._server_ports.add(port)
        return port

    def find_kernel_panic(self):
        consoles = (guest.console.read_text(errors="replace") for guest in self._guests)
        return next((text for text in consoles if "Kernel panic" in text), None)

    def close(self):
        self._guests, self._server_ports, self._fabric = (), set(), "roce"
        with contextlib.suppress(BrokenPipeError):
            self._stack.close()


lab = Lab()


def pytest_runtest_protocol(item):
    """Reruns a test on new guests if Soft-RoCE has crashed a guest's kernel, which is not a failure
    of the proxy. Prints the end of the kernel log."""
    if "guests" not in item.fixturenames:
        return None
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for _ in range(RETRIES_AFTER_PANIC + 1):
        reports = runtestprotocol(item, log=False)
        if not (panic := lab.find_kernel_panic()):
            break
        print(f"\nA guest's kernel crashed during {item.name}:\n{panic[-5000:]}")
        lab.close()
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def pytest_sessionfinish():
    lab.close()


@pytest.fixture
def fabric():
    """A module overrides this with "iwarp" to use Soft-iWARP instead of Soft-RoCE."""
    return "roce"


@pytest.fixture
def guests(fabric):
    return lab.get_guests(fabric)


@pytest.fixture
def grpc_backend(guests):
    """The port of a gRPC server on the second guest."""
    return lab.start_server(f"{GRPC_COMMAND} serve 127.0.0.1:{GRPC_PORT}", GRPC_PORT)


@pytest.fixture(scope="session")
def bytecode_cache(tmp_path_factory):
    """A PYTHONPYCACHEPREFIX for the stream tests, since compiling is slow in a guest."""
    directory = tmp_path_factory.mktemp("bytecode")
    env = {
        "PYTHONPYCACHEPREFIX": str(directory),
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    modules = ["tests/e2e/test_streams.py", "tests/e2e/test_failover.py"]
    subprocess.run(
        ["/usr/bin/python3", "-m", "pytest", "-qq", "--collect-only", *modules],
        cwd=ROOT,
        env={**os.environ, **env},
        check=True,
    )
    return directory


class GuestProxy:
    def __init__(self, guest, config, user, program):
        self.guest, self._command, self.pid = guest, f"{user} /run/{program}", None
        self._log_name = f"proxy{next(_file_numbers)}.log"
        self.path = guest.write("proxy.ini", render_ini(config))
        self.start()

    def start(self):
        self.pid = self.guest.start(f"{self._command} run {self.path}", self._log_name)

    def stop(self, signal_number=signal.SIGTERM):
        pid, self.pid = self.pid, None
        return self.guest.stop(pid, signal_number)

    @property
    def log(self):
        return self.guest.read(self._log_name)

    def get_status(self):
        return self.guest.get_status(ADMIN)

    def sum_link_counter(self, counter):
        return sum(link[counter] for link in self.get_status()["links"])

    def wait_for_transport(self, transport, count=1):
        wait_until(
            lambda: [link["transport"] for link in self.get_status()["links"]]
            == [transport] * count,
            f"{self.guest.name} to have {count} link(s), on {transport}",
        )

    def get_resource_usage(self):
        """Returns pinned memory as the proxy counts it, and the kernel's counts of descriptors,
        queue pairs and pinned memory."""
        return self.get_status()["pinned_bytes"], self.guest.run(
            f"ls -l /proc/{self.pid}/fd | grep -vc socket; ss -Hanp | grep pid={self.pid}, | "
            f"grep -vc :9471; rdma resource show qp | grep -c 'type RC'; "
            f"grep VmPin /proc/{self.pid}/status"
        )


class GuestPair:
    """`credentials` maps ini keys to file contents. `programs` maps "ingress" or "egress" to a
    program in /run. `grpc` is (route port, backend port) of a second route. `addresses` are
    additional addresses of the server, each of which gets a link."""

    def __init__(
        self,
        guests,
        backend=ECHO_PORT,
        transport="rdma",
        workers=1,
        both=None,
        rdma=None,
        route=None,
        user=UNPRIVILEGED_PREFIX,
        expected_transport="rdma",
        credentials=None,
        programs=None,
        grpc=None,
        addresses=(),
    ):
        self.client, self.server = guests
        self.port, self.link_count = ROUTE_PORT, workers * max(len(addresses), 1)

        files = {"secret_file": SECRET} if credentials is None else credentials
        programs = {"ingress": "sidelane", "egress": "sidelane", **(programs or {})}

        def make_config(guest, proxy_keys, sections):
            return {
                "proxy": {
                    "admin": ADMIN,
                    "transport": transport,
                    "workers": workers,
                    **{key: guest.write(key, text) for key, text in files.items()},
                    "drain_timeout": "1s",
                    **proxy_keys,
                    **(both or {}),
                },
                # An emulated guest can stall for longer than any real device would.
                "rdma": {"ack_timeout": "250ms", **(rdma or {})},
                **sections,
            }

        listen = f"{'0.0.0.0' if addresses else self.server.address}:7471"
        peer = ", ".join(f"{address}:7471" for address in addresses) or listen
        routes = {"route app": {"listen": f"127.0.0.1:{ROUTE_PORT}", "peer": peer, **(route or {})}}
        services = {"service app": {"backend": f"127.0.0.1:{backend}"}}
        if grpc:
            calls, grpc_backend = (f"127.0.0.1:{port}" for port in grpc)
            routes["route calls"] = {"listen": calls, "peer": peer, "protocol": "grpc"}
            services["service calls"] = {"backend": grpc_backend}
        self.egress = GuestProxy(
            self.server,
            make_config(self.server, {"listen": listen}, services),
            user,
            programs["egress"],
        )
        self.ingress = GuestProxy(
            self.client, make_config(self.client, {}, routes), user, programs["ingress"]
        )
        self.proxies, self._initial_transport = (self.ingress, self.egress), expected_transport

    def wait_for_transport(self, transport=None):
        for proxy in self.proxies:
            proxy.wait_for_transport(transport or self._initial_transport, self.link_count)

    def transfer_bytes(self, size):
        result = json.loads(self.client.run(f"{TRAFFIC_COMMAND} transfer {ROUTE_PORT} {size}", 400))
        assert result["bytes"] == size

    @contextlib.contextmanager
    def run_load(self, bulk_interval=0.03):
        """Runs three streams whose hashes are checked when the block ends. The bulk stream sleeps
        `bulk_interval` seconds after each write; the default saturates both guests."""
        name = f"load{next(_file_numbers)}"
        stop_file = f"{self.client.directory}/{name}.stop"
        pid = self.client.start(
            f"{TRAFFIC_COMMAND} load {ROUTE_PORT} {stop_file} {bulk_interval}", name
        )
        try:
            self.wait_for_progress()
            yield
        finally:
            self.client.write(f"{name}.stop", "")
            status = self.client.stop(pid, 0, 90)
            print(self.client.read(name))
        assert status == 0

    def wait_for_progress(self, size=200000, route=0):
        def get_delivered_bytes():
            return self.ingress.get_status()["routes"][route]["bytes_out"]

        target_count = get_delivered_bytes() + size
        wait_until(lambda: get_delivered_bytes() > target_count, "traffic to flow")


@pytest.fixture
def start_roce_pair(guests, fabric):
    """start_roce_pair(...) returns a GuestPair whose link is up. RNR errors fail the test."""
    pairs = []

    def start_roce_pair(**options):
        pairs.append(GuestPair(guests, **options))
        pairs[-1].wait_for_transport()
        return pairs[-1]

    yield start_roce_pair
    proxies = [proxy for pair in pairs for proxy in pair.proxies]
    statuses = [proxy.stop() for proxy in proxies if proxy.pid]
    for proxy in proxies:
        print(f"--- {proxy.guest.name} ---\n{proxy.log[-8000:]}")
    for guest in guests:
        guest.run(f"tc qdisc del dev eth1 root || true; ip link set eth1 mtu {RDMA_MTU} up")
        if fabric == "roce":  # iWARP has no RNR NAK; it closes the connection
            for counter in ("rcvd_rnr_err", "send_rnr_err"):
                assert get_device_counter(guest, counter) == 0, counter
    assert not any(statuses)
