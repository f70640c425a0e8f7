"""Connects once for each line "METHOD HOST PORT" on stdin, and prints the server's text or the name
of the errno value."""
import ctypes
import errno
import os
import socket
import struct
import sys

CLONE_NEWNET = 0x40000000
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 22, 38, 2
TCP_FASTOPEN_CONNECT, TCP_FASTOPEN_NO_COOKIE = 30, 34
libc = ctypes.CDLL(None)


def install_seccomp_filter():
    allow_all = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
    program = struct.pack("HP", 1, ctypes.addressof(allow_all))
    assert libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
    assert libc.prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, program, 0, 0) == 0


def create_foreign_socket(family):
    """Returns a socket of a new network namespace, in which every address is unreachable."""
    with open("/proc/self/ns/net") as original_netns:
        assert libc.unshare(CLONE_NEWNET) == 0
        sock = socket.socket(family)
        assert libc.setns(original_netns.fileno(), CLONE_NEWNET) == 0
    return sock


def read_server_text(method, address):
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    if method == "seccomp":
        install_seccomp_filter()
    if method == "foreign":
        sock = create_foreign_socket(family)
    else:
        sock = socket.socket(family, proto=socket.IPPROTO_MPTCP if method == "mptcp" else 0)
    with sock:
        if method == "deferred":
            sock.setsockopt(socket.IPPROTO_TCP, TCP_FASTOPEN_CONNECT, 1)
            sock.setsockopt(socket.IPPROTO_TCP, TCP_FASTOPEN_NO_COOKIE, 1)
        if method == "sendto":
            sock.sendto(b".", socket.MSG_FASTOPEN, address)
        elif method == "sendmsg":
            sock.sendmsg([b"."], [], socket.MSG_FASTOPEN, address)
        else:
            sock.connect(address)
            sock.send(b".")
        return sock.recv(100).decode()


for line in sys.stdin:
    method, host, port = line.split()
    if method == "fork" and os.fork() > 0:
        os.wait()
        break
    try:
        print(read_server_text(method, (host.strip("[]"), int(port))), flush=True)
    except OSError as error:
        print(errno.errorcode[error.errno], flush=True)
