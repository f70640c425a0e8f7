"""Backends whose health a test can change."""
import socket
import subprocess

import grpc

from .client import wait_until_listening
from .grpc_service import GrpcServer
from .ports import allocate_address, parse_address
from .wait import TIMEOUT, require_program

SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"


class GrpcHealthBackend(GrpcServer):
    """Implements the gRPC health service from `health`. While `failing`, Name fails."""

    def __init__(self, name="server", address=None):
        self.health, self.failing, self.check_count = {"": SERVING}, False, 0
        super().__init__(address or allocate_address(), name, threads=16)

    def _handle_check(self, request, context):
        self.check_count += 1
        service = request[2:].decode()
        if service not in self.health:
            context.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
        return self.health[service]

    def _handle_name(self, request, context):
        if self.failing:
            context.abort(grpc.StatusCode.UNAVAILABLE, "injected failure")
        return self.name.encode()


class Nginx:
    """Responds with `name`, and with 503 after set_healthy(False). `options` follow `listen`."""

    def __init__(self, directory, name, options=""):
        self.address, self._unhealthy_flag = allocate_address(), directory / f"{name}.unhealthy"
        temp_paths = "".join(
            f"{kind}_temp_path {directory};"
            for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        config = directory / f"{name}.conf"
        config.write_text(
            f"daemon off; master_process off; pid {directory}/{name}.pid; events {{}}"
            f"http {{ access_log off; {temp_paths} server {{ listen {self.address} {options};"
            f"if (-f {self._unhealthy_flag}) {{ return 503 {name}; }} return 200 {name}; }} }}"
        )
        self.process = subprocess.Popen([require_program("nginx"), "-e", "stderr", "-c", config])
        wait_until_listening(self.address)

    def set_healthy(self, is_healthy):
        if is_healthy:
            self._unhealthy_flag.unlink()
        else:
            self._unhealthy_flag.touch()

    def close(self):
        self.process.kill()
        self.process.wait()


class FullBacklogListener:
    """A listener whose accept queue is full, so the kernel drops every further SYN."""

    def __init__(self):
        self.address = allocate_address()
        target = parse_address(self.address)[1]
        self._server = socket.create_server(target, backlog=0)
        self._queued_client = socket.create_connection(target, TIMEOUT)

    def close(self):
        self._queued_client.close()
        self._server.close()


def get_name_or_error_code(client, timeout=TIMEOUT):
    """Calls Name. Returns the server's name, or the name of the status code on failure."""
    try:
        return client.name(b"", timeout=timeout).decode()
    except grpc.RpcError as error:
        return error.code().name
