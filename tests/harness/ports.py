"""Allocates ports that collide with neither other test processes nor outgoing connections."""
import collections
import itertools
import os
import socket

PORTS = range(12000, 32000)  # below the ephemeral port range
MAX_RESERVED = 256

_candidates = itertools.islice(itertools.cycle(PORTS), os.getpid() * 499 % len(PORTS), None)
_locks = collections.deque()


def _reserve_port(port):
    """Locks `port` with an abstract Unix socket, which is released when this process exits."""
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(f"\0sidelane-test-port-{port}")
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
    except OSError:
        lock.close()
        return False
    _locks.append(lock)
    if len(_locks) > MAX_RESERVED:
        _locks.popleft().close()
    return True


def allocate_port():
    """Returns a port that stays reserved for MAX_RESERVED calls, so a test can restart on it."""
    return next(port for port in itertools.islice(_candidates, len(PORTS)) if _reserve_port(port))


def allocate_address(host="127.0.0.1"):
    return f"{host}:{allocate_port()}"


def parse_address(address):
    """Returns (family, sockaddr) for `host:port`, `[v6]:port`, `unix:PATH` or `unix:@NAME`."""
    if address.startswith("unix:@"):
        return socket.AF_UNIX, "\0" + address.removeprefix("unix:@")
    if address.startswith("unix:"):
        return socket.AF_UNIX, address.removeprefix("unix:")
    host, _, port = address.rpartition(":")
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    return family, (host.strip("[]"), int(port))


def get_port(address):
    return parse_address(address)[1][1]
