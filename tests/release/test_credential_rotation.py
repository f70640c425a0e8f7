"""The current program rejects a release whose credentials were revoked, and keeps serving one that
follows a rotation. Both take real time, so all pairs run concurrently."""
import contextlib
import functools
import time

import pytest

from harness import Pair, assert_echoes, wait_until
from harness.certificates import CertificateAuthority, replace_file, write_secret

MAX_REVOCATION_SECONDS = 30


class Secrets:
    def __init__(self, directory):
        self._directory = directory
        self._old, self._new = (
            write_secret(directory / name).read_bytes() for name in ("old", "new")
        )

    def create_files(self, side):
        return {
            "secret_file": replace_file(self._directory / side, self._old),
            "old_secret_file": self._directory / f"{side}-old",
        }

    def accept_both(self, side):
        replace_file(self._directory / f"{side}-old", self._old)

    def present_new(self, side):
        replace_file(self._directory / side, self._new)

    def accept_only_new(self, side):
        self.present_new(side)
        replace_file(self._directory / f"{side}-old", b"")


class Certificates:
    def __init__(self, directory):
        self._directory = directory
        self._old = CertificateAuthority(directory, "old")
        self._new = CertificateAuthority(directory, "new")

    def _write_ca_bundle(self, side, *authorities):
        bundle = b"".join(authority.path.read_bytes() for authority in authorities)
        return replace_file(self._directory / f"{side}-ca", bundle)

    def create_files(self, side):
        return {
            **self._old.issue(side, f"{side}.test"),
            "ca_file": self._write_ca_bundle(side, self._old),
        }

    def accept_both(self, side):
        self._write_ca_bundle(side, self._old, self._new)

    def present_new(self, side):
        self._new.issue(side, f"{side}.test")

    def accept_only_new(self, side):
        self._write_ca_bundle(side, self._new)


class Scenario:
    """A pair with one stream that stays open."""

    def __init__(
        self, spawn_proxy, backend, directory, credentials_class, transport, program, released_side
    ):
        directory.mkdir()
        self.name, self.files = directory.name, credentials_class(directory)
        self.pair = Pair(
            functools.partial(spawn_proxy, directory=directory),
            backend,
            transport,
            route={"connect_timeout": "2s"},
            ingress=self.files.create_files("ingress"),
            egress=self.files.create_files("egress"),
            start=False,
        )
        getattr(self.pair, released_side).program = program
        self.pair.egress.start()
        self.pair.ingress.start()
        self.pair.wait_until_up(transport)
        self.open_stream = self.pair.connect()
        assert_echoes(self.open_stream)

    def apply_step(self, step, side):
        proxy = getattr(self.pair, side)
        count = proxy.log.count("credentials reloaded")
        step(side)
        wait_until(lambda: proxy.log.count("credentials reloaded") > count, "the reload")

    def accepts_streams(self):
        with self.pair.connect() as client, contextlib.suppress(ConnectionError):
            client.sendall(b"?")
            return client.recv(1) == b"?"
        return False

    def rotate_credentials(self):
        for step in (self.files.accept_both, self.files.present_new, self.files.accept_only_new):
            for side in ("egress", "ingress"):
                self.apply_step(step, side)
                self.assert_working()

    def assert_working(self):
        assert self.accepts_streams(), self.name
        assert_echoes(self.open_stream)

    def close(self):
        self.pair.close()


@pytest.mark.parametrize(
    "released_side, current_side", [("ingress", "egress"), ("egress", "ingress")]
)
def test_revocation_is_timely_and_rotation_loses_no_stream(
    release, spawn_proxy, start_server, close_at_teardown, tmp_path, released_side, current_side
):
    def start_scenarios(purpose, transport):
        return [
            close_at_teardown(
                Scenario(
                    spawn_proxy,
                    start_server(),
                    tmp_path / f"{purpose}-{credentials_class.__name__}",
                    credentials_class,
                    transport,
                    release.program,
                    released_side,
                )
            )
            for credentials_class in (Secrets, Certificates)
        ]

    # A link on shm survives without its TCP connection; a link on tcp does not.
    revoked, rotated = start_scenarios("revoked", "shm"), start_scenarios("rotated", "tcp")
    for scenario in revoked:
        scenario.files.accept_only_new(current_side)
    deadline = time.monotonic() + MAX_REVOCATION_SECONDS
    for scenario in rotated:
        scenario.rotate_credentials()

    def are_all_revoked():
        for scenario in rotated:
            scenario.assert_working()
        return all(
            "accepts no new streams" in getattr(scenario.pair, current_side).log
            for scenario in revoked
        )

    wait_until(are_all_revoked, timeout=deadline - time.monotonic())
    for scenario in revoked:
        assert not scenario.accepts_streams(), scenario.name
        assert_echoes(scenario.open_stream)
    for scenario in rotated:
        assert scenario.pair.ingress.get_links()[0]["resumes"] > 0
        scenario.pair.assert_resets({})
