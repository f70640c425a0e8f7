"""Executes commands for a Host (host.py), with JSON lines on stdin and stdout.

It needs only the standard library. At EOF on stdin it kills the processes that it started.
"""
import contextlib
import http.client
import json
import os
import signal
import subprocess
import sys
import urllib.request
from typing import Any, Callable

processes: dict[int, "subprocess.Popen[bytes]"] = {}
opener_without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def kill_process_group(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run_command(command: str, timeout: float) -> tuple[int, str]:
    process = subprocess.Popen(
        ["sh", "-ec", command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        output = process.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired:
        kill_process_group(process)
        output = process.communicate()[0] + b"\n(timed out)"
    return process.returncode, output.decode(errors="replace")


def start_process(command: str, log: str) -> int:
    with open(log, "ab") as output:
        process = subprocess.Popen(
            ["sh", "-c", f"exec {command}"],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    processes[process.pid] = process
    return process.pid


def stop_process(pid: int, signal_number: int, timeout: float) -> int:
    process = processes.pop(pid)
    process.send_signal(signal_number)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(timeout)
    kill_process_group(process)
    return process.returncode


def read_file(path: str) -> str:
    with open(path, errors="replace") as file:
        return file.read()


def write_file(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)


def fetch_url(url: str) -> str:
    with opener_without_proxy.open(url, timeout=20) as reply:
        return str(reply.read().decode())


def main() -> None:
    actions: list[Callable[..., Any]] = [
        run_command,
        start_process,
        stop_process,
        read_file,
        write_file,
        fetch_url,
    ]
    by_name = {action.__name__: action for action in actions}
    signal.signal(signal.SIGINT, lambda *_: None)  # EOF on stdin follows
    try:
        print(json.dumps({"value": "ready"}), flush=True)
        for line in sys.stdin:
            name, *arguments = json.loads(line)
            try:
                response = {"value": by_name[name](*arguments)}
            except (OSError, http.client.HTTPException) as error:
                response = {"error": str(error)}
            print(json.dumps(response), flush=True)
    finally:
        for process in processes.values():
            kill_process_group(process)


if __name__ == "__main__":
    main()
