"""The package and its unit under a real systemd. `tests/portability systemd` runs this.

The unit's proxy and a peer outside the unit each have a route to the other, and both services use
one echo server. Their links are restricted to rdma, on Soft-RoCE.
"""
import contextlib
import itertools
import signal

import pytest

from harness import ROOT, render_ini
from host import wait_until

TRAFFIC_COMMAND = f"python3 /host{ROOT}/tests/roce/traffic.py"
CLIENTS = f"python3 /host{ROOT}/tests/systems/clients.py"
CONFIG_PATH = "/etc/sidelane/sidelane.ini"
ECHO_PORT = 7000
UNIT = {"listen": 7471, "admin": 9471, "route": 7100}
PEER = {"listen": 7472, "admin": 9472, "route": 7200}
LOADERS = "modprobe@ib_uverbs.service modprobe@rdma_ucm.service"

file_numbers = itertools.count()


def format_config(local_ports, remote_ports):
    return render_ini(
        {
            "proxy": {
                "listen": f"192.0.2.1:{local_ports['listen']}",
                "admin": f"127.0.0.1:{local_ports['admin']}",
                "secret_file": "/etc/secret",
                "transport": "rdma",
                "failover_timeout": "30s",  # the guest's one emulated core also runs dpkg
                "resume_timeout": "60s",
            },
            "service echo": {"backend": f"127.0.0.1:{ECHO_PORT}"},
            "route echo": {
                "listen": f"127.0.0.1:{local_ports['route']}",
                "peer": f"192.0.2.1:{remote_ports['listen']}",
            },
        }
    )


class Machine:
    def __init__(self, guest, packages):
        self.guest, self.run, self._packages = guest, guest.run, packages
        self._logs = {}  # by pid of each running command
        self._cursor = self.run("journalctl -n 0 -q --show-cursor").split()[-1]

    def start(self, command):
        log = f"{next(file_numbers)}.log"
        pid = self.guest.start(command, log)
        self._logs[pid] = log
        return pid

    def install(self, name):
        return self.run(f"dpkg --install {self._packages[name]}", timeout=300)

    def install_config(self, text):
        self.run(f"install -D -m 644 {self.guest.write('unit.ini', text)} {CONFIG_PATH}")

    def start_unit(self, package="current"):
        self.install(package)
        self.install_config(format_config(UNIT, PEER))
        self.run("systemctl --no-reload enable sidelane; systemctl start sidelane")
        return self.get_main_pid()

    def add_device(self):
        self.run("modprobe rdma_rxe; rdma link add rxe0 type rxe netdev eth0")

    def start_peer(self):
        self.run(f"dpkg -x {self._packages['current']} /opt/peer")
        self.start(f"{TRAFFIC_COMMAND} serve {ECHO_PORT}")
        path = self.guest.write("peer.ini", format_config(PEER, UNIT))
        self.start(f"/opt/peer/usr/bin/sidelane run {path}")
        self.guest.wait_until_listening(ECHO_PORT)
        self.wait_for_links()

    def wait_for_links(self):
        """Waits until the newest process has both links on rdma."""
        wait_until(
            lambda: [link["transport"] for link in self.get_status()["links"]] == ["rdma"] * 2,
            "links",
        )

    @contextlib.contextmanager
    def run_client(self, kind):
        """Runs clients.py in the mode `kind` on both routes, and asserts that it succeeds."""
        stop = f"/run/stop{next(file_numbers)}"
        pid = self.start(f"{CLIENTS} {kind} {stop} {UNIT['route']} {PEER['route']}")
        yield
        self.run(f"touch {stop}")
        log = self._logs.pop(pid)
        assert self.guest.stop(pid, 0, 90) == 0, self.guest.read(log)

    def assert_forwards_traffic(self):
        with self.run_client("reconnecting"):
            pass

    def wait_for_stream_count(self, field, min_count):
        """Waits until `field` reaches `min_count` on the newest process's route and service."""

        def is_reached():
            status = self.get_status()
            return min(status["routes"][0][field], status["services"][0][field]) >= min_count

        wait_until(is_reached, f"{field} to reach {min_count}")

    @contextlib.contextmanager
    def open_connections(self):
        with self.run_client("persistent"):
            self.wait_for_stream_count("streams", 1)
            yield

    def get_status(self, side=UNIT):
        return self.guest.get_status(f"127.0.0.1:{side['admin']}")

    def get_unit_property(self, name):
        return self.run(f"systemctl show --value --property {name} sidelane").strip()

    def get_main_pid(self):
        return int(self.get_unit_property("MainPID"))

    def list_processes(self):
        listing = self.run("cat /sys/fs/cgroup/system.slice/sidelane.service/cgroup.procs || true")
        return {int(word) for word in listing.split() if word.isdigit()}

    def read_journal(self):
        return self.run(
            f"journalctl --sync; journalctl -u sidelane --after-cursor '{self._cursor}'"
        )

    def close(self):
        print(self.read_journal())  # shown only on failure
        for pid in self._logs:
            self.guest.stop(pid, signal.SIGKILL)
        self.run(f"rm -rf /etc/sidelane; systemctl --no-reload unmask {LOADERS}")
        self.run("dpkg --purge sidelane; rdma link delete rxe0 || true", timeout=300)


@pytest.fixture
def machine(guest, packages, close_at_teardown):
    """The guest without the package and with no RDMA module loaded."""
    guest.run("echo 0123456789abcdef0123456789abcdef >/etc/secret")
    guest.run("modprobe -r rdma_rxe rdma_ucm ib_uverbs; [ ! -e /sys/module/ib_uverbs ]")
    return close_at_teardown(Machine(guest, packages))


@pytest.mark.parametrize("installed, upgrade", [("current", "newer"), ("released", "current")])
def test_upgrade_loses_and_refuses_no_connection(machine, installed, upgrade):
    machine.add_device()
    previous = machine.start_unit(installed)
    machine.start_peer()
    with machine.open_connections():
        with machine.run_client("reconnecting"):
            machine.wait_for_stream_count("streams_total", 3)
            assert "sidelane:" not in machine.install(upgrade)
            new_pid = machine.get_main_pid()
            machine.wait_for_links()
            machine.wait_for_stream_count("streams_total", 3)
        assert new_pid != previous and machine.list_processes() == {previous, new_pid}
        assert machine.run(f"readlink /proc/{previous}/exe /proc/{new_pid}/exe").splitlines() == [
            "/usr/bin/sidelane (deleted)",
            "/usr/bin/sidelane",
        ]
        wait_until(
            lambda: machine.get_status()["replaced_streams"] == 2,
            "only the open connections to be left",
        )
    wait_until(lambda: machine.list_processes() == {new_pid}, "the previous process to exit")
    assert machine.get_unit_property("ActiveState") == "active"
    assert machine.get_unit_property("NRestarts") == "0"
    assert machine.get_main_pid() == new_pid and "not our child" not in machine.read_journal()
    machine.assert_forwards_traffic()

    machine.run("systemctl reload sidelane")
    wait_until(lambda: machine.get_status()["reloads"]["ok"] == 1, "the new process to reload")
    machine.run(f"kill -KILL {new_pid}")
    wait_until(lambda: machine.get_unit_property("NRestarts") == "1", "systemd to start it again")
    machine.wait_for_links()
    machine.assert_forwards_traffic()


def test_failed_upgrade_leaves_previous_proxy_running(machine):
    machine.add_device()
    previous = machine.start_unit()
    machine.start_peer()
    with machine.open_connections():
        machine.install_config(format_config(UNIT, PEER) + "no_such_key = 1\n")
        assert "the previous one continues" in machine.install("newer")
        assert machine.list_processes() == {previous} and machine.get_main_pid() == previous
        assert "no_such_key" in machine.read_journal()

        machine.install_config(format_config(UNIT, PEER))
        machine.run("systemctl kill --kill-who=main -s USR2 sidelane")
        wait_until(lambda: machine.get_main_pid() != previous, "the replacement")
    machine.assert_forwards_traffic()


@pytest.mark.parametrize("modules", ["loaded by the unit", "loaded later"])
def test_device_that_appears_later_is_used(machine, modules):
    if modules == "loaded later":
        machine.run(f"systemctl --no-reload mask {LOADERS}")
    pid = machine.start_unit()
    assert ("ib_uverbs" in machine.guest.read("/proc/modules")) == (modules != "loaded later")
    machine.add_device()
    machine.start_peer()
    machine.assert_forwards_traffic()
    assert machine.get_main_pid() == pid


def test_removal_stops_the_proxy_and_purging_leaves_the_operators_file(machine):
    machine.install("current")
    machine.run(
        f"cp {CONFIG_PATH}.example {CONFIG_PATH}; systemctl enable --now sidelane; sidelane status"
    )
    previous = machine.get_main_pid()
    machine.run("dpkg --remove sidelane")
    assert machine.get_unit_property("ActiveState") == "inactive"
    machine.run(f"[ ! -e /proc/{previous} ]; [ -e {CONFIG_PATH}.example ]")
    machine.run("dpkg --purge sidelane")
    assert machine.run(
        "find /etc/sidelane /etc/systemd /run /usr/lib -name 'sidelane*'"
    ).split() == ["/etc/sidelane", CONFIG_PATH]
