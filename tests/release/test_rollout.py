"""Hot restart and mixed credentials between a release and the current program."""
import os
import select
import signal

import pytest

from harness import ROOT, SIDELANE, TIMEOUT, Load, allocate_address, assert_echoes, wait_until
from harness.application import run_and_get_output
from harness.certificates import CertificateAuthority, write_secret
from harness.hot_restart import Replacer, assert_serves


@pytest.mark.parametrize("transport", ["tcp", "shm"])
@pytest.mark.parametrize("first_side", ["ingress", "egress"])
@pytest.mark.parametrize("direction", ["upgrade", "rollback"])
def test_replacing_a_release_keeps_open_connections(
    release,
    make_pair,
    start_server,
    fault_proxy,
    close_at_teardown,
    tmp_path,
    transport,
    first_side,
    direction,
):
    replace = close_at_teardown(Replacer())
    secret = {"secret_file": write_secret(tmp_path / "secret")}
    pair = make_pair(start_server(), transport, both=secret, via=fault_proxy, start=False)
    old, new = [release.program, SIDELANE][:: 1 if direction == "upgrade" else -1]
    pair.start(old)
    order = [pair.ingress, pair.egress][:: 1 if first_side == "ingress" else -1]
    streams, previous = [], []
    with Load(pair.address, streams=2, max_block_size=64, reconnect=True) as load:
        for proxy in order:
            streams.append(pair.connect())
            assert_echoes(streams[-1])
            proxy.program = new
            previous.append(replace(proxy))
            load.wait_for_progress(10)
        # /streams of the new process includes the streams of the replaced one.
        for stream in streams:
            for proxy in order:
                proxy.wait_for_stream(client="%s:%d" % stream.getsockname())
        pair.fault_proxy.reset_connections()
        assert [process.poll() for process in previous] == [None, None]
        for stream in streams:
            assert_echoes(stream)
            stream.close()
        assert [process.wait(TIMEOUT) for process in previous] == [0, 0]
    pair.assert_resets({})


def test_released_initiator_resumes_and_moves_to_replacement(
    make_mixed_pair, start_server, fault_proxy, close_at_teardown, tmp_path
):
    replace = close_at_teardown(Replacer())
    secret = {"secret_file": write_secret(tmp_path / "secret")}
    pair = make_mixed_pair("ingress", start_server(), both=secret, via=fault_proxy)
    with Load(pair.address, streams=1, max_block_size=64, reconnect=True) as load:
        stream = pair.connect()
        assert_echoes(stream)
        first, second = replace(pair.egress), replace(pair.egress)
        pair.fault_proxy.reset_connections()
        assert_echoes(stream)
        assert second.wait(TIMEOUT) == 0
        wait_until(
            lambda: pair.egress.get_service()["streams_total"], "a stream in the new process"
        )
        load.wait_for_progress()
    stream.close()
    assert first.wait(TIMEOUT) == 0
    assert_serves(pair.address)


@pytest.mark.parametrize("released_side", ["ingress", "egress"])
@pytest.mark.parametrize("kind", ["secret", "certificate"])
def test_proxy_with_both_credentials_accepts_release_with_either(
    make_mixed_pair, start_server, tmp_path, released_side, kind
):
    kinds = {
        "secret": {"secret_file": write_secret(tmp_path / "secret")},
        "certificate": CertificateAuthority(tmp_path, "ca").issue("proxy", "proxy.example"),
    }
    both = {**kinds["secret"], **kinds["certificate"]}
    pair = make_mixed_pair(
        released_side,
        start_server(),
        **{"ingress": both, "egress": both, released_side: kinds[kind]},
    )
    assert_serves(pair.address)
    assert "authentication failed" not in pair.ingress.log + pair.egress.log


SYSTEMCTL = """#!/bin/sh
echo "$@" >> "$0.calls"
case $1 in
show) sed -n 's/.*replaced by process \\([0-9]*\\).*/\\1/p' "$LOG" | grep . || echo "$MAIN" ;;
kill) kill -USR2 "$MAIN" ;;
esac
"""


@pytest.mark.parametrize("running", ["current", "released"])
def test_package_upgrade_replaces_running_proxy(release, spawn_proxy, tmp_path, running):
    """Runs postinst with mocks of systemd's commands."""
    for name, text in {"systemctl": SYSTEMCTL, "systemd-sysusers": "#!/bin/sh\n"}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    proxy = spawn_proxy("proxy", {"proxy": {"listen": allocate_address()}}, start=False)
    if running == "released":
        proxy.program = release.program
    proxy.start()
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "MAIN": str(proxy.pid), "LOG": proxy.log_path}
    script = ROOT / "deploy/systemd/postinst"
    warnings = run_and_get_output("sh", "-c", f"sh {script} configure 0.2.0 2>&1", env=env)
    new_pidfd = os.pidfd_open(int(proxy.wait_for_log(r"replaced by process (\d+)")[1]))
    try:
        assert warnings == "" and proxy.wait() == 0 and proxy.query_admin("/readyz")[0] == 200
    finally:
        signal.pidfd_send_signal(new_pidfd, signal.SIGTERM)
        assert select.select([new_pidfd], [], [], TIMEOUT)[0]
        os.close(new_pidfd)
