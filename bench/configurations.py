"""The configurations under test: a proxy pair between load and backend, or a direct connection."""
import contextlib
import dataclasses
from typing import Callable, Iterator, NamedTuple, Optional

from backends import Backend, Launcher
from host import Host, HostError
from topologies import Topology, allocate_port, run_server

SECRET = "only for the benchmark, which carries nothing private"


class Traffic(NamedTuple):
    """The backend and options that a workload needs. Reference proxies are tuned by them."""

    backend: Backend
    http2: bool = False
    bulk: bool = False
    rate_limit: str = ""


@dataclasses.dataclass
class Hop:
    """One proxy of a pair: it listens on `listen`, and forwards to `target`."""

    topology: Topology
    host: Host
    listen: str
    target: str
    traffic: Traffic
    is_ingress: bool
    admin: str = ""
    transport: str = ""
    pid: int = 0

    def get_cpu_seconds(self) -> float:
        lines = self.host.run(f"cat /proc/{self.pid}/task/*/schedstat").splitlines()
        return sum(int(line.split()[0]) for line in lines) / 1e9

    def get_resident_bytes(self) -> int:
        status = self.host.read(f"/proc/{self.pid}/smaps_rollup").split()
        return int(status[status.index("Rss:") + 1]) * 1024

    def require_rings(self) -> None:
        (app,) = self.host.get_status(self.admin)["routes" if self.is_ingress else "services"]
        ring_bytes, total_bytes = app["ring_bytes"], app["bytes_in"] + app["bytes_out"]
        if 2 * ring_bytes <= total_bytes:
            side = "client" if self.is_ingress else "backend"
            raise HostError(f"only {ring_bytes} of the {side}'s {total_bytes} bytes used rings")


Proxy = Callable[[Hop], str]  # writes the configuration, and returns the command


def configure_sidelane(
    transport: str = "",
    proxy: str = "",
    rdma: str = "",
    encrypt: bool = False,
    released: bool = False,
) -> Proxy:
    def make_command(hop: Hop) -> str:
        topology, traffic = hop.topology, hop.traffic
        hop.admin, hop.transport = f"127.0.0.1:{allocate_port()}", transport or topology.transport
        lines = ["[proxy]", f"admin = {hop.admin}", proxy, f"transport = {hop.transport}"]
        if topology.shm_dir:
            lines += [f"shm_dir = {topology.shm_dir}"]
        if encrypt or topology.client is not topology.server:
            lines += [
                f"secret_file = {hop.host.write('secret', SECRET)}",
                f"encrypt = {'on' if encrypt else 'off'}",
            ]
        if hop.is_ingress:
            lines += [
                "[route app]",
                f"listen = {hop.listen}",
                f"peer = {hop.target}",
                f"protocol = {'http2' if traffic.http2 else 'tcp'}",
                f"rate_limit = {traffic.rate_limit}" if traffic.rate_limit else "",
            ]
        else:
            lines += [f"listen = {hop.listen}", "[service app]", f"backend = {hop.target}"]
        text = "\n".join(lines + ["[rdma]", rdma] * bool(rdma))
        program = topology.release if released else f"{topology.bin_directory}/sidelane"
        return f"{program} run {hop.host.write(f'{hop.is_ingress}.ini', text)}"

    return make_command


def configure_haproxy(splice: bool) -> Proxy:
    def make_command(hop: Hop) -> str:
        h2 = " proto h2" if hop.traffic.http2 else ""
        lines = [
            "global",
            "nbthread 1",
            "maxconn 6000",
            "tune.pipesize 262144",
            *["tune.bufsize 262144"] * hop.traffic.bulk,
            "defaults",
            "timeout connect 5s",
            "timeout client 1h",
            "timeout server 1h",
            "option tcp-smart-accept",
            "option tcp-smart-connect",
            *(["mode http", "http-reuse always"] if h2 else ["mode tcp"]),
            *["option splice-request", "option splice-response"] * splice,
            "listen app",
            f"bind {hop.listen}{h2}",
            f"server next {hop.target}{h2}",
            "",
        ]
        return "haproxy -db -f " + hop.host.write(f"{hop.is_ingress}.cfg", "\n".join(lines))

    return make_command


def make_nginx_command(hop: Hop) -> str:
    buffer = "256k" if hop.traffic.bulk else "16k"
    text = f"""load_module /usr/lib/nginx/modules/ngx_stream_module.so;
        daemon off; master_process off; pid {hop.host.directory}/{hop.is_ingress}.pid;
        events {{ worker_connections 12000; multi_accept on; }}
        stream {{ server {{ listen {hop.listen} backlog=4096; proxy_pass {hop.target};
                            proxy_buffer_size {buffer}; proxy_half_close on; }} }}"""
    return f"nginx -e stderr -c {hop.host.write(f'{hop.is_ingress}.conf', text)}"


def make_nghttpx_command(hop: Hop) -> str:
    front, back = (address.replace(":", ",") for address in (hop.listen, hop.target))
    return (
        "nghttpx --conf /dev/null --single-process --single-thread --no-via --no-ocsp "
        "--no-add-x-forwarded-proto --no-server-rewrite --no-location-rewrite "
        f"--frontend-http2-max-concurrent-streams 1000 -f '{front};no-tls' -b '{back};;proto=h2'"
    )


class Configuration(NamedTuple):
    label: str
    proxy: Optional[Proxy] = None
    preloaded: tuple[str, ...] = ()  # "client", "backend" or both
    uses_yield: bool = False
    is_released: bool = False  # uses the release's library

    def get_launcher(self, topology: Topology, side: str) -> Launcher:
        if side not in self.preloaded:
            return Launcher()
        program = topology.release if self.is_released else f"{topology.bin_directory}/sidelane"
        return Launcher(program, "SIDELANE_YIELD=1" * self.uses_yield)


BOTH_SIDES = ("client", "backend")
ENCRYPTED_TCP = configure_sidelane("tcp", encrypt=True)

# In the order of the tables.
CONFIGS = {
    "direct": Configuration("direct TCP"),
    "ib_send_bw": Configuration("ib_send_bw"),
    "rings": Configuration("rings", configure_sidelane(), BOTH_SIDES),
    "rings-yield": Configuration(
        "rings, yielding", configure_sidelane(proxy="poll = yield"), BOTH_SIDES, uses_yield=True
    ),
    "rings-tcp-encrypted": Configuration("rings, encrypted tcp", ENCRYPTED_TCP, BOTH_SIDES),
    "rings-client": Configuration("rings, client only", configure_sidelane(), ("client",)),
    "rings-backend": Configuration("rings, backend only", configure_sidelane(), ("backend",)),
    "library-only": Configuration("library, no sidecar", None, BOTH_SIDES),
    "sidelane": Configuration("sockets", configure_sidelane()),
    "sidelane-tcp": Configuration("sockets, tcp", configure_sidelane("tcp")),
    "sidelane-tcp-encrypted": Configuration("sockets, encrypted tcp", ENCRYPTED_TCP),
    "sidelane-adaptive": Configuration(
        "sockets, poll = adaptive", configure_sidelane(proxy="poll = adaptive")
    ),
    "sidelane-spin": Configuration("sockets, poll = spin", configure_sidelane(proxy="poll = spin")),
    "sidelane-2-workers": Configuration(
        "sockets, two workers", configure_sidelane(proxy="workers = 2")
    ),
    "sidelane-encrypted": Configuration("sockets, encrypted", configure_sidelane(encrypt=True)),
    "sidelane-send-only": Configuration(
        "sockets, bulk = off", configure_sidelane(rdma="bulk = off")
    ),
    "release": Configuration("the release", configure_sidelane(released=True)),
    "release-rings": Configuration(
        "the release, rings", configure_sidelane(released=True), BOTH_SIDES, is_released=True
    ),
    "release-tcp-encrypted": Configuration(
        "the release, encrypted tcp", configure_sidelane("tcp", encrypt=True, released=True)
    ),
    "haproxy": Configuration("HAProxy", configure_haproxy(splice=False)),
    "haproxy-splice": Configuration("HAProxy, splicing", configure_haproxy(splice=True)),
    "nginx": Configuration("nginx", make_nginx_command),
    "nghttpx": Configuration("nghttpx", make_nghttpx_command),
}
REFERENCE_PROXIES = ["haproxy", "haproxy-splice", "nginx", "nghttpx"]

# Maps each configuration of the released program to the equivalent of the current program.
RELEASED = {
    "release": "sidelane",
    "release-rings": "rings",
    "release-tcp-encrypted": "sidelane-tcp-encrypted",
}


@dataclasses.dataclass
class ProxyChain:
    topology: Topology
    config: Configuration
    address: str  # the load generator connects here
    hops: list[Hop]

    def get_cpu_seconds(self) -> float:
        return sum(hop.get_cpu_seconds() for hop in self.hops)

    def wrap_client_command(self, command: str) -> str:
        return self.config.get_launcher(self.topology, "client").wrap_command(command)

    def require_rings(self) -> None:
        for hop, side in zip(self.hops, BOTH_SIDES):
            if side in self.config.preloaded:
                hop.require_rings()


@contextlib.contextmanager
def start_chain(
    topology: Topology, config: Configuration, traffic: Traffic
) -> Iterator[ProxyChain]:
    """Starts a new backend and the proxies of `config`."""
    backend = f"{'127.0.0.1' if config.proxy else topology.server.address}:{allocate_port()}"
    with contextlib.ExitStack() as stack:
        launcher = config.get_launcher(topology, "backend")
        stack.enter_context(traffic.backend(topology, backend, launcher))
        if not config.proxy:
            yield ProxyChain(topology, config, backend, [])
            return
        peer = f"{topology.server.address}:{allocate_port()}"
        remote = Hop(topology, topology.server, peer, backend, traffic, is_ingress=False)
        local = Hop(
            topology,
            topology.client,
            f"127.0.0.1:{allocate_port()}",
            peer,
            traffic,
            is_ingress=True,
        )
        for hop in (remote, local):
            hop.pid = stack.enter_context(run_server(hop.host, config.proxy(hop), hop.listen))
        if local.admin:
            local.host.wait_for_link(local.admin, local.transport)
        yield ProxyChain(topology, config, local.listen, [local, remote])
