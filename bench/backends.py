"""The backend servers, each configured for its best speed on two cores."""
import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import Callable, Iterator, NamedTuple

from host import wait_until
from topologies import LIBRARY, Topology, run_server

GRPC_ECHO = f"{sys.executable} {Path(__file__).with_name('grpc_echo.py')}"
PAGE_BYTES = 1024
CALL_BYTES = 100
TLS_FILE = "tls.pem"


class Launcher(NamedTuple):
    """Starts a command under `program exec`, or unchanged if `program` is empty."""

    program: str = ""
    environment: str = ""

    def wrap_command(self, command: str) -> str:
        return (
            f"env {self.environment} {self.program} exec -- {command}" if self.program else command
        )


Backend = Callable[[Topology, str, Launcher], contextlib.AbstractContextManager[object]]


def _from_command(command: Callable[[Topology, str, str], str]) -> Backend:
    """Turns `command(topology, ip, port)`, which returns a command line, into a Backend."""

    def start_backend(
        topology: Topology, address: str, launcher: Launcher
    ) -> contextlib.AbstractContextManager[int]:
        ip, port = address.split(":")
        return run_server(
            topology.server, launcher.wrap_command(command(topology, ip, port)), address
        )

    return start_backend


@_from_command
def start_echo(topology: Topology, ip: str, port: str) -> str:
    return f"{topology.bin_directory}/bench-load serve {ip}:{port}"


@_from_command
def start_redis(topology: Topology, ip: str, port: str) -> str:
    return (
        f"redis-server --bind {ip} --port {port} --protected-mode no --save '' "
        f"--dir {topology.server.directory}"
    )


@_from_command
def start_memcached(topology: Topology, ip: str, port: str) -> str:
    return f"memcached -l {ip} -p {port} -t 1 -u $(id -un)"


@_from_command
def start_nginx(topology: Topology, ip: str, port: str) -> str:
    directory = topology.server.directory
    topology.server.write("page", "x" * PAGE_BYTES)
    temp_names = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    text = f"""daemon off; master_process off; pid {directory}/backend.pid; events {{ }}
        http {{ access_log off; keepalive_requests 1000000000; open_file_cache max=10;
                {" ".join(f"{name}_temp_path {directory};" for name in temp_names)}
                server {{ listen {ip}:{port}; root {directory}; }} }}"""
    return f"nginx -e stderr -c {topology.server.write('backend.conf', text)}"


@_from_command
def start_nghttpd(topology: Topology, ip: str, port: str) -> str:
    topology.server.write("index.html", "x" * CALL_BYTES)
    return f"nghttpd --no-tls -m 1000 -d {topology.server.directory} -a {ip} {port}"


@_from_command
def start_grpcio(topology: Topology, ip: str, port: str) -> str:
    return f"{GRPC_ECHO} serve {ip}:{port}"


def get_grpc_program(topology: Topology) -> str:
    return f"{topology.bin_directory}/grpc/bench-grpc"


@_from_command
def start_grpc(topology: Topology, ip: str, port: str) -> str:
    return f"{get_grpc_program(topology)} serve {ip}:{port}"


@_from_command
def start_grpc_with_tls(topology: Topology, ip: str, port: str) -> str:
    pem = topology.server.run(
        "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=localhost "
        "-keyout - 2>/dev/null"
    )
    topology.client.write(TLS_FILE, pem)
    return f"{get_grpc_program(topology)} serve {ip}:{port} {topology.server.write(TLS_FILE, pem)}"


def find_postgres_directory() -> Path:
    return max(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: float(path.parent.name))


@contextlib.contextmanager
def start_postgres(topology: Topology, address: str, launcher: Launcher) -> Iterator[None]:
    """PostgreSQL refuses to run as root, so it gets its own directory and copy of Sidelane."""
    host, bin_directory = topology.server, find_postgres_directory()
    ip, port = address.split(":")
    home = f"{host.directory}/postgres"
    user = "setpriv --reuid 65534 --regid 65534 --clear-groups " * (os.geteuid() == 0)
    is_new = host.run_unchecked(f"mkdir -m 777 {home}")[0] == 0
    if is_new:
        host.run(
            f"""cd {home}
            {user}{bin_directory}/initdb -A trust -U postgres --no-locale --no-sync data
            echo host all all all trust >>data/pg_hba.conf"""
        )
    if launcher.program:
        program = Path(launcher.program)
        host.run(f"cp {program} {program.with_name(LIBRARY)} {home}")
        launcher = launcher._replace(program=f"{home}/{program.name}")
    server = f"{bin_directory}/postgres -D {home}/data -h {ip} -p {port} -k '' -F -c jit=off"
    client = f"-h {ip} -p {port} -U postgres"
    # SIGINT shuts it down gracefully; SIGKILL would leak its shared memory.
    command = f"env -C {home} {user}{launcher.wrap_command(server)}"
    with run_server(host, command, address, signal.SIGINT):
        wait_until(lambda: host.run(f"{bin_directory}/pg_isready {client}"), "PostgreSQL")
        if is_new:
            host.run(f"{bin_directory}/pgbench -i -q {client} postgres")
        yield
