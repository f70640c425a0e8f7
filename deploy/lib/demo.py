"""Starts two proxies with Redis and a gRPC server behind them, and sends traffic through."""
import csv
import secrets
import signal
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

from host import Host, HostError, open_local_host
from lab import UNPRIVILEGED_PREFIX, boot_two_guests, get_device_counter, get_tx_bytes

GREETER = f"{sys.executable} {Path(__file__).with_name('greeter.py')}"

LIBRARY = "libsidelane-preload.so"

SERVER_INI = """[proxy]
name = db
listen = {server}:{peer}
admin = 127.0.0.1:{server_admin}
transport = {transport}
secret_file = {secret}
drain_timeout = 1s

[service redis]
backend = 127.0.0.1:{redis}

[service redis-rings]
backend = 127.0.0.1:{rings}

[service greeter]
backend = 127.0.0.1:{greeter}
"""
CLIENT_INI = """[proxy]
name = web
admin = 127.0.0.1:{client_admin}
transport = {transport}
secret_file = {secret}
drain_timeout = 1s

[route redis]
listen = 127.0.0.1:{redis_route}
peer = {server}:{peer}

[route redis-rings]
listen = 127.0.0.1:{rings_route}
peer = {server}:{peer}

[route greeter]
listen = 127.0.0.1:{greeter_route}
peer = {server}:{peer}
protocol = grpc
"""


@dataclass(frozen=True)
class DemoMode:
    """Where the demo runs. `caveat` states the limits of its measurements."""

    transport: str
    requests: int
    caveat: str


MODES = {
    "device": DemoMode(
        "rdma, tcp",
        30000,
        "Both proxies are on this machine, so no network is crossed: direct is loopback TCP.",
    ),
    "local": DemoMode(
        "shm, tcp",
        30000,
        "The proxies are joined by shared memory, and direct is loopback TCP. These results say "
        "nothing about RDMA hardware.",
    ),
    "guests": DemoMode(
        "rdma, tcp",
        5000,
        "Soft-RoCE between emulated guests. These results say nothing about RDMA hardware.",
    ),
}


def allocate_ports(*names: str) -> dict[str, int]:
    sockets = {name: socket.create_server(("127.0.0.1", 0)) for name in names}
    ports = {name: sock.getsockname()[1] for name, sock in sockets.items()}
    for sock in sockets.values():
        sock.close()
    return ports


def print_command_output(host: Host, title: str, command: str) -> None:
    output = host.run(command).strip().splitlines()
    print(f"\n== {title}", *(line for line in output if line.strip()), sep="\n", flush=True)


def compare_rates(client: Host, commands: dict[str, str], mode: DemoMode) -> None:
    """`commands` has a redis-benchmark command for each row; the first is the baseline."""
    print("\n== redis-benchmark, 50 clients: requests a second, in one short run")
    print(f"{'':8}{'SET':>18}{'GET':>18}", flush=True)
    baseline: list[float] = []
    for name, command in commands.items():
        rows = csv.reader(
            client.run(f"{command} -c 50 -n {mode.requests} -t set,get --csv").splitlines()
        )
        rates = [float(row[1]) for row in rows if row and row[0] in ("SET", "GET")]
        baseline = baseline or rates
        cells = (f"{rate:>11,.0f}{rate / base:>6.2f}x" for rate, base in zip(rates, baseline))
        print(f"{name:8}{''.join(cells)}", flush=True)
    print(
        "direct has no proxy; socket goes through the pair; ring does too, with `sidelane exec` "
        f"at both ends.\n{mode.caveat}"
    )


def start_redis(server: Host, prefix: str, port: int) -> None:
    """Binds only loopback and, in a guest, the address on the guests' private network."""
    addresses = " ".join({"127.0.0.1", server.address})
    server.start(
        f"{prefix} redis-server --bind {addresses} --port {port} --protected-mode no --save '' "
        f"--dir {server.directory}",
        f"redis{port}.log",
    )


def run_demo(client: Host, server: Host, sidelane: str, mode: DemoMode) -> None:
    backends = ["redis", "rings", "greeter"]
    ports = allocate_ports(
        "peer", "server_admin", "client_admin", *backends, *(f"{name}_route" for name in backends)
    )
    secret, transport, preloaded = secrets.token_hex(32), mode.transport, f"{sidelane} exec --"
    start_redis(server, "", ports["redis"])
    start_redis(server, preloaded, ports["rings"])
    server.start(f"{GREETER} serve 127.0.0.1:{ports['greeter']}", "greeter.log")
    proxies = []
    for host, name, template in ((server, "db", SERVER_INI), (client, "web", CLIENT_INI)):
        ini = template.format(
            server=server.address, transport=transport, secret=host.write("secret", secret), **ports
        )
        proxies.append(
            (host, host.start(f"{sidelane} run {host.write(f'{name}.ini', ini)}", f"{name}.log"))
        )
    admin = f"127.0.0.1:{ports['client_admin']}"
    try:
        client.wait_for_link(admin, transport.split(",")[0])
    except HostError as error:
        raise HostError(f"{error}\n{client.read('web.log')}{server.read('db.log')}") from None
    for name in backends:
        server.wait_until_listening(ports[name])

    redis = f"-p {ports['redis_route']}"
    print_command_output(
        client,
        "redis-cli SET, then GET, through the pair",
        f"redis-cli {redis} set greeting hello; redis-cli {redis} get greeting",
    )
    benchmarks = {
        "direct": f"redis-benchmark -h {server.address} -p {ports['redis']}",
        "socket": f"redis-benchmark {redis}",
        "ring": f"{preloaded} redis-benchmark -p {ports['rings_route']}",
    }
    compare_rates(client, benchmarks, mode)
    print_command_output(
        client, "A gRPC call", f"{GREETER} call 127.0.0.1:{ports['greeter_route']}"
    )
    print_command_output(client, "sidelane status", f"{sidelane} status {admin}")
    for host, pid in proxies:
        host.stop(pid)


def main(mode_name: str, program: str) -> None:
    if mode_name == "guests":
        print(
            "No RDMA device here: booting two Soft-RoCE guests. They are emulated, so their speed "
            "says nothing about hardware.",
            flush=True,
        )
        with boot_two_guests([Path(program), Path(program).with_name(LIBRARY)]) as (client, server):
            run_demo(client, server, f"{UNPRIVILEGED_PREFIX} /run/sidelane", MODES[mode_name])
            print(
                f"\n== The client's guest sent\n"
                f"{get_device_counter(client, 'sent_pkts')} RDMA packets, "
                f"{get_tx_bytes(client, 'eth1')} bytes on the RDMA wire, and "
                f"{get_tx_bytes(client, 'eth0')} on the TCP wire"
            )
    else:
        with open_local_host() as host:
            run_demo(host, host, program, MODES[mode_name])


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        main(*sys.argv[1:])
    except HostError as failure:
        hint = "\n`deploy/demo --local` needs no guests." if sys.argv[1] == "guests" else ""
        sys.exit(f"demo: {failure}{hint}")
    except KeyboardInterrupt:
        sys.exit(130)
