"""Injects transport failures into a running proxy."""
import ctypes
import errno
import os
import socket

from .wait import skip_or_fail

PIDFD_GETFD = 438


def break_shared_memory(proxy):
    """Shuts down the Unix sockets of the shm transports of `proxy`, which makes them fail."""
    pidfd = os.pidfd_open(proxy.pid)
    for name in os.listdir(f"/proc/{proxy.pid}/fd"):
        fd = ctypes.CDLL(None, use_errno=True).syscall(PIDFD_GETFD, pidfd, int(name), 0)
        if fd < 0 and ctypes.get_errno() != errno.EBADF:
            skip_or_fail(f"pidfd_getfd: {os.strerror(ctypes.get_errno())}")
        if fd >= 0 and os.readlink(f"/proc/self/fd/{fd}").startswith("socket:"):
            with socket.socket(fileno=fd) as sock:
                if sock.family == socket.AF_UNIX and b"sidelane-" in os.fsencode(
                    sock.getsockname()
                ):
                    sock.shutdown(socket.SHUT_RDWR)
        elif fd >= 0:
            os.close(fd)
    os.close(pidfd)
