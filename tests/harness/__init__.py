"""Helpers for the end-to-end tests. tests/conftest.py builds fixtures from them."""
from .backends import Listener, Server, serve_digest, serve_echo
from .client import (
    assert_echoes,
    assert_reset,
    close_with_reset,
    connect,
    fill_send_buffer,
    make_payload,
    read_all,
    read_exactly,
    read_response,
    send_and_read_all,
    wait_until_listening,
)
from .fault_proxy import FaultProxy
from .faults import break_shared_memory
from .load import Load
from .pair import Pair
from .ports import allocate_address, allocate_port
from .program import PLAIN_SIDELANE, ROOT, SIDELANE, run_sidelane
from .proxy import Proxy, render_ini
from .wait import TIMEOUT, require_program, require_root, skip_or_fail, wait_until

__all__ = [
    "PLAIN_SIDELANE",
    "ROOT",
    "SIDELANE",
    "TIMEOUT",
    "FaultProxy",
    "Listener",
    "Load",
    "Pair",
    "Proxy",
    "Server",
    "allocate_address",
    "allocate_port",
    "assert_echoes",
    "assert_reset",
    "break_shared_memory",
    "close_with_reset",
    "connect",
    "fill_send_buffer",
    "make_payload",
    "read_all",
    "read_exactly",
    "read_response",
    "render_ini",
    "require_program",
    "require_root",
    "run_sidelane",
    "send_and_read_all",
    "serve_digest",
    "serve_echo",
    "skip_or_fail",
    "wait_until",
    "wait_until_listening",
]
