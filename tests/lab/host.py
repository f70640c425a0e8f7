"""Runs commands on this machine, on a remote one through ssh, or in a guest (lab.py)."""
import contextlib
import json
import select
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import IO, Any, Callable, Iterator, Optional, TypeVar

ROOT = Path(__file__).resolve().parents[2]
AGENT = Path(__file__).with_name("agent.py")

T = TypeVar("T")


class HostError(Exception):
    pass


class Host:
    """A client of agent.py. Other hosts reach it at `address`; `directory` is for scratch files."""

    console: Optional[Path] = None  # the kernel log of a guest

    def __init__(self, name: str, address: str, reader: IO[bytes], writer: IO[bytes]) -> None:
        self.name, self.address = name, address
        self._reader, self._writer = reader, writer
        self._read_response(180)
        self.directory = self.run("d=$(mktemp -d); chmod 755 $d; echo $d").strip()

    def _read_response(self, timeout: float) -> Any:
        if not select.select([self._reader], [], [], timeout)[0]:
            raise HostError(f"{self.name}: no response from the agent within {timeout:g} s")
        response = json.loads(self._reader.readline() or '{"error": "the agent has exited"}')
        if "error" in response:
            raise HostError(f"{self.name}: {response['error']}")
        return response["value"]

    def _call_agent(self, *request: Any, timeout: float = 0) -> Any:
        self._writer.write(json.dumps(request).encode() + b"\n")
        self._writer.flush()
        return self._read_response(timeout + 60)

    def run_unchecked(self, command: str, timeout: float = 120) -> tuple[int, str]:
        """Runs a shell command and returns its exit status and output."""
        status, output = self._call_agent("run_command", command, timeout, timeout=timeout)
        return status, output

    def run(self, command: str, timeout: float = 120) -> str:
        status, output = self.run_unchecked(command, timeout)
        if status != 0:
            raise HostError(f"{self.name}: `{command}` exited with status {status}:\n{output}")
        return output

    def start(self, command: str, log: str) -> int:
        """Starts `command` in the background with its output in the file `log`. Returns its pid."""
        return int(self._call_agent("start_process", command, f"{self.directory}/{log}"))

    def stop(self, pid: int, signal_number: int = signal.SIGTERM, timeout: float = 30) -> int:
        """Signals `pid` and returns its exit status. With signal 0 it only waits for the exit."""
        return int(
            self._call_agent("stop_process", pid, int(signal_number), timeout, timeout=timeout)
        )

    def read(self, path: str) -> str:
        return str(self._call_agent("read_file", str(Path(self.directory, path))))

    def write(self, name: str, text: str) -> str:
        """Returns the file's path."""
        self._call_agent("write_file", f"{self.directory}/{name}", text)
        return f"{self.directory}/{name}"

    def get_status(self, admin: str) -> Any:
        return json.loads(self._call_agent("fetch_url", f"http://{admin}/status"))

    def wait_until_listening(self, port: int) -> None:
        wait_until(lambda: self.run(f"ss -Hltn sport = {port}"), f"port {port} on {self.name}")

    def wait_for_link(self, admin: str, transport: str = "") -> None:
        """Waits until every link is up, on `transport` if given."""

        def are_links_up() -> bool:
            transports = [link["transport"] for link in self.get_status(admin)["links"]]
            return bool(transports) and all(name and transport in name for name in transports)

        wait_until(are_links_up, f"a link {transport and f'over {transport} '}on {self.name}")


def wait_until(condition: Callable[[], Optional[T]], description: str, timeout: float = 90) -> T:
    """Returns the first true value of `condition()`, retrying on HostError until `timeout`."""
    deadline, cause, interval = time.monotonic() + timeout, "", 0.01
    while time.monotonic() < deadline:
        try:
            if value := condition():
                return value
        except HostError as error:
            cause = f": {error}"
        time.sleep(interval)
        interval = min(2 * interval, 0.2)
    raise HostError(f"timed out after {timeout:g} s waiting for {description}{cause}")


@contextlib.contextmanager
def _start_agent(name: str, address: str, command: list[str]) -> Iterator[Host]:
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as agent:
        assert agent.stdin and agent.stdout
        host = Host(name, address, agent.stdout, agent.stdin)
        try:
            yield host
        finally:
            with contextlib.suppress(HostError, OSError):
                host.run(f"rm -r {host.directory}")


def open_local_host(address: str = "127.0.0.1") -> contextlib.AbstractContextManager[Host]:
    return _start_agent("this machine", address, [sys.executable, str(AGENT)])


def open_remote_host(login: list[str], address: str) -> contextlib.AbstractContextManager[Host]:
    """`login` is a prefix that runs a shell command on the host, such as ["ssh", "node2"]."""
    return _start_agent(
        login[-1], address, [*login, f"python3 -c {shlex.quote(AGENT.read_text())}"]
    )
