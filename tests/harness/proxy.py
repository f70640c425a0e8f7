"""Controls one `sidelane run` process."""
import http.client
import json
import os
import re
import signal
import subprocess
from pathlib import Path
from urllib.parse import urlencode

from .ports import allocate_address
from .program import SANITIZER_REPORT, SIDELANE
from .wait import TIMEOUT, wait_until

SAMPLE = re.compile(r"^(\w+)(?:\{(.*)\})? (\S+)$", re.MULTILINE)
LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


def render_ini(config):
    """Formats {"proxy": {...}, "route NAME": {...}} as ini text, omitting None values."""
    lines = []
    for section, keys in config.items():
        lines.append(f"[{section}]")
        for key, value in keys.items():
            if isinstance(value, (list, tuple)):
                value = ", ".join(map(str, value))
            if value is not None:
                lines.append(f"{key} = {value}")
    return "\n".join(lines) + "\n"


class Proxy:
    """`config` is as for render_ini(). `prefix` is a command that execs the proxy, such as
    prlimit."""

    def __init__(self, directory, name, config, prefix=(), env=None):
        defaults = {"name": name, "admin": allocate_address(), "drain_timeout": "500ms"}
        self.config = {"proxy": {}, **{section: dict(keys) for section, keys in config.items()}}
        self.config["proxy"] = {**defaults, **self.config["proxy"]}
        if queue_pairs := os.environ.get("SIDELANE_TEST_QUEUE_PAIRS"):
            self.config["rdma"] = {"queue_pairs": queue_pairs, **self.config.get("rdma", {})}
        self.name = name
        self.admin = self.config["proxy"]["admin"]
        self.listen = self.config["proxy"].get("listen")
        self.path = Path(directory) / f"{name}.ini"
        self.log_path = Path(directory) / f"{name}.log"
        self.process = None
        self.program = SIDELANE
        self.prefix = list(map(str, prefix))
        self._env = {**os.environ, **(env or {})}
        self._stopped_by_test = False
        self.log_path.touch()
        self.write_config()

    def write_config(self, text=None):
        """Atomically replaces the ini file with `text`, or by default with `self.config`."""
        temporary = self.path.with_suffix(".new")
        temporary.write_text(render_ini(self.config) if text is None else text)
        temporary.replace(self.path)

    def start(self, wait=True):
        """Starts or restarts the process, appending to the same log."""
        assert not self.is_running
        self._stopped_by_test = False
        self._log_start = len(self.log)
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                [*self.prefix, self.program, "run", self.path],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._env,
            )
        if wait:
            wait_until(self._is_ready, f"{self.name} to be ready")
        return self

    def _is_ready(self):
        assert self.is_running, f"{self.name} exited with {self.process.returncode}:\n{self.log}"
        if self.admin is None:
            return re.search(r"\bready\b", self.log[self._log_start :])
        try:
            return self.query_admin("/readyz")[0] == 200
        except OSError:
            return False

    @property
    def is_running(self):
        return self.process is not None and self.process.poll() is None

    @property
    def pid(self):
        return self.process.pid

    def signal(self, signal_number):
        self._stopped_by_test |= signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGKILL)
        self.process.send_signal(signal_number)
        if signal_number == signal.SIGSTOP:  # delivery is asynchronous
            os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def wait(self, timeout=TIMEOUT):
        """Returns the exit status. The test must check it, since teardown no longer does."""
        self._stopped_by_test = True
        return self.process.wait(timeout)

    def stop(self):
        self.signal(signal.SIGTERM)
        assert self.wait() == 0, self.log

    def kill(self):
        self.signal(signal.SIGKILL)
        self.wait()

    def reload(self):
        """Applies `self.config` and waits until the proxy has accepted it."""
        before = self.get_status()["reloads"]["ok"]
        self.write_config()
        self.signal(signal.SIGHUP)
        wait_until(lambda: self.get_status()["reloads"]["ok"] > before, f"{self.name} to reload")

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def wait_for_log(self, pattern):
        """Waits until the log matches the regular expression `pattern`, and returns the match."""
        return wait_until(lambda: re.search(pattern, self.log), f"{self.name} to log {pattern!r}")

    def query_admin(self, path, method="GET"):
        """Sends a request to the admin port and returns the status code and body."""
        connection = http.client.HTTPConnection(self.admin, timeout=TIMEOUT)
        try:
            connection.request(method, path)
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def get_status(self):
        code, body = self.query_admin("/status")
        assert code == 200, body
        return json.loads(body)

    def get_links(self, **fields):
        """Returns the links in /status that match `fields`, such as state="up"."""
        return [link for link in self.get_status()["links"] if fields.items() <= link.items()]

    def wait_for_links(self, count=1, **fields):
        """Waits until at least `count` links match `fields`, and returns them."""

        def get_links_if_enough():
            links = self.get_links(**fields)
            return links if len(links) >= count else None

        return wait_until(get_links_if_enough, f"{self.name} to have {count} link(s) with {fields}")

    def wait_for_stream(self, **filters):
        """Waits until exactly one entry of /streams matches `filters`, and returns it."""

        def get_only_stream():
            code, body = self.query_admin(f"/streams?{urlencode(filters)}")
            assert code == 200, body
            streams = json.loads(body)["streams"]
            return streams[0] if len(streams) == 1 else None

        return wait_until(get_only_stream, f"{self.name} to have one stream with {filters}")

    def get_route(self, name="app"):
        return next(route for route in self.get_status()["routes"] if route["name"] == name)

    def get_service(self, name="app"):
        return next(service for service in self.get_status()["services"] if service["name"] == name)

    def get_metric(self, name, **labels):
        """Returns the sum of the samples of `sidelane_NAME` that have `labels`, or 0."""
        return sum(
            float(value)
            for sample_name, pairs, value in SAMPLE.findall(self.query_admin("/metrics")[1])
            if sample_name == f"sidelane_{name}"
            and labels.items() <= dict(LABEL.findall(pairs)).items()
        )

    def count_descriptors(self):
        return len(os.listdir(f"/proc/{self.pid}/fd"))

    def get_memory_bytes(self, field):
        """Returns a `field` of /proc/PID/status, such as VmRSS."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024

    def get_cpu_seconds(self):
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def begin_teardown(self):
        """Separate from finish_teardown() so that several proxies drain concurrently."""
        self._expects_zero_exit = self.process is not None and (
            self.is_running or not self._stopped_by_test
        )
        if self.is_running:
            self.signal(signal.SIGCONT)
            self.signal(signal.SIGTERM)

    def finish_teardown(self):
        """Returns a description of a hang, a crash or a sanitizer report, or None."""
        if self.process is None:
            return None
        try:
            code = self.wait()
        except subprocess.TimeoutExpired:
            self.kill()
            return "did not exit after SIGTERM"
        if SANITIZER_REPORT.search(self.log):
            return "has a sanitizer report in its log"
        if (self._expects_zero_exit and code != 0) or (code < 0 and code != -signal.SIGKILL):
            return f"exited with status {code}"
        return None
