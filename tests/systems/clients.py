"""Echo clients for the guest: `persistent|reconnecting STOP_FILE PORT...`.

`persistent` keeps one connection to each port, and `reconnecting` opens a new one for every round.
Both fail on a wrong byte or a failed connection. The last round starts after STOP_FILE exists.
"""
import os
import socket
import sys
import time

INTERVAL_SECONDS = 0.2
SIZE, LAST_SIZE = 100, 60000


def connect_to_port(port):
    return socket.create_connection(("127.0.0.1", int(port)), 60)


def check_echo(sock, size):
    data = os.urandom(size)
    sock.sendall(data)
    with sock.makefile("rb") as reader:
        assert reader.read(size) == data


def generate_sizes(stop_file):
    while not os.path.exists(stop_file):
        yield SIZE
        time.sleep(INTERVAL_SECONDS)
    yield LAST_SIZE


def run_persistent(stop_file, *ports):
    sockets = [connect_to_port(port) for port in ports]
    for size in generate_sizes(stop_file):
        for sock in sockets:
            check_echo(sock, size)


def run_reconnecting(stop_file, *ports):
    for size in generate_sizes(stop_file):
        for port in ports:
            with connect_to_port(port) as sock:
                check_echo(sock, size)


if __name__ == "__main__":
    {"persistent": run_persistent, "reconnecting": run_reconnecting}[sys.argv[1]](*sys.argv[2:])
