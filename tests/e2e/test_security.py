"""Peer authentication, authorization and payload encryption."""
import http.client
import itertools
import time

import pytest

from harness import (
    Listener,
    Load,
    allocate_address,
    assert_echoes,
    assert_reset,
    connect,
    read_exactly,
    run_sidelane,
    wait_until,
)
from harness.certificates import CertificateAuthority, replace_file, write_secret

WEB, DB = "spiffe://prod/ns/shop/sa/web", "db.prod.test"
MARKER = b"a marker that an eavesdropper would see"
BUSY_ALERT = bytes([21, 3, 3, 0, 2, 2, 80])


@pytest.fixture
def secret(tmp_path):
    return {"secret_file": write_secret(tmp_path / "secret")}


@pytest.fixture
def authority(tmp_path):
    return CertificateAuthority(tmp_path, "ca")


def test_shared_secret_with_or_without_a_final_newline(
    make_parametrized_pair, start_server, secret, tmp_path
):
    stripped = replace_file(tmp_path / "bare", secret["secret_file"].read_bytes().strip())
    proxies = make_parametrized_pair(
        start_server(), ingress=secret, egress={"secret_file": stripped}
    )
    assert_echoes(proxies.connect())
    assert proxies.ingress.get_links()[0]["encrypted"] == (proxies.transport != "shm")


def test_handshake_aborted_by_overload_is_not_reported_as_bad_credentials(
    make_pair, start_server, secret, close_at_teardown
):
    proxies = make_pair(start_server(), both=secret, start=False)
    interceptor = close_at_teardown(Listener())
    proxies.ingress.config["route app"]["peer"] = interceptor.address
    proxies.ingress.write_config()
    proxies.egress.start()
    proxies.ingress.start(wait=False)
    with interceptor.accept() as local, connect(proxies.egress.listen) as remote:
        header = read_exactly(local, 5)
        remote.sendall(header + read_exactly(local, int.from_bytes(header[3:], "big")))
        assert remote.recv(1)  # the secret is accepted, but the initiator aborts
        local.sendall(BUSY_ALERT)
        output = proxies.ingress.wait_for_log(r"TLS failed: .*\n")[0]
    assert "TLS failed" in proxies.egress.wait_for_log(r"rejected a handshake from .*\n")[0]
    assert "busy with other handshakes" in output


def test_certificates_give_each_side_an_identity(make_pair, start_server, authority):
    proxies = make_pair(
        start_server(),
        ingress=authority.issue("web", WEB),
        egress=authority.issue("db", DB),
        route={"peer_identity": DB.upper()},
        service={"allow": "other.test, spiffe://prod/ns/shop/*"},
    )
    assert_echoes(proxies.connect())
    assert proxies.ingress.get_links()[0]["identity"] == DB
    assert proxies.egress.get_links()[0]["identity"] == WEB


@pytest.fixture
def credentials(secret, authority, tmp_path):
    unknown_ca_keys = CertificateAuthority(tmp_path, "foreign").issue("untrusted", DB)
    return {
        "none": {},
        "secret": secret,
        "other secret": {"secret_file": write_secret(tmp_path / "other")},
        "certificate": authority.issue("good", DB),
        "unknown CA": {**unknown_ca_keys, "ca_file": authority.path},
        "expired": authority.issue("expired", DB, days=-1),
        "wrong name": authority.issue("misnamed", "mismatch.test"),
    }


@pytest.mark.parametrize(
    "initiator, responder, initiator_message, responder_message",
    [
        ("other secret", "secret", "different secret", "different secret"),
        ("none", "secret", "requires credentials", "has no credentials"),
        ("secret", "none", "has no credentials", "we have none"),
        ("secret", "certificate", "uses certificates", "uses secret_file"),
        ("certificate", "secret", "uses secret_file", "offers no secret"),
        ("unknown CA", "certificate", "unknown CA", "unknown CA"),
        ("certificate", "unknown CA", "unknown CA", "unknown CA"),
        ("expired", "certificate", "expired", "expired"),
        ("certificate", "expired", "expired", "expired"),
        (
            "certificate",
            "wrong name",
            "wrong name: it says 'mismatch.test'",
            "rejected a handshake from",
        ),
    ],
)
def test_untrusted_peer_is_rejected_and_both_sides_log_reason(
    make_pair, start_server, credentials, initiator, responder, initiator_message, responder_message
):
    route = {"connect_timeout": "200ms"}
    if "cert_file" in credentials[initiator]:
        route["peer_identity"] = DB
    proxies = make_pair(
        start_server(),
        "auto",
        ingress=credentials[initiator],
        egress=credentials[responder],
        route=route,
        start=False,
    )
    proxies.egress.start()
    proxies.ingress.start().wait_for_log(f"authentication failed: .*{initiator_message}")
    proxies.egress.wait_for_log(responder_message)
    assert_reset(proxies.connect())
    assert not proxies.backend.accepted and not proxies.egress.get_links()
    assert proxies.egress.get_metric("handshake_failures_total") > 0


def test_peer_given_by_name_must_have_that_name(
    spawn_proxy, authority, start_server, close_at_teardown
):
    for name, log_pattern in (("localhost", "up on"), ("elsewhere.test", "wrong name")):
        egress = spawn_proxy(
            f"egress-{name}",
            {"proxy": {"listen": allocate_address(), **authority.issue(name, name)}},
        )
        spawn_proxy(
            f"ingress-{name}",
            {
                "proxy": authority.issue("web", WEB),
                "route app": {
                    "listen": allocate_address(),
                    "peer": egress.listen.replace("127.0.0.1", "localhost"),
                },
            },
        ).wait_for_log(log_pattern)


def test_denied_identity_is_logged_at_a_bounded_rate_and_counted(
    make_pair, start_server, authority
):
    proxies = make_pair(
        start_server(),
        ingress={**authority.issue("web", WEB), "name": "admin.test"},
        egress=authority.issue("db", DB),
        service={"allow": "admin.test"},
    )
    for _ in range(100):
        assert_reset(proxies.connect())
    assert not proxies.backend.accepted
    assert proxies.egress.get_metric("service_resets_total", reason="denied") == 100
    assert 0 < proxies.egress.log.count(f"does not allow the identity '{WEB}'") < 50


def test_only_the_same_identity_may_resume(make_pair, start_listener, fault_proxy, authority):
    proxies = make_pair(
        start_listener(),
        via=fault_proxy,
        ingress=authority.issue("web", WEB),
        egress=authority.issue("db", DB),
    )
    client, _ = proxies.open_stream()
    authority.issue("web", "spiffe://prod/ns/other/sa/web")
    proxies.ingress.wait_for_log("credentials reloaded")
    proxies.fault_proxy.reset_connections()
    assert_reset(client)
    proxies.egress.wait_for_log("resumes a link that is unknown here")


@pytest.mark.parametrize(
    "ingress, egress, visible",
    [("on", "on", False), ("off", "on", False), ("on", "off", False), ("off", "off", True)],
)
def test_payload_is_cleartext_only_if_both_sides_disable_encryption(
    make_pair, start_server, fault_proxy, secret, ingress, egress, visible
):
    recorded = {True: bytearray(), False: bytearray()}

    def record_traffic(data, upstream):
        recorded[upstream] += data
        return data

    proxies = make_pair(
        start_server(),
        both=secret,
        ingress={"encrypt": ingress},
        egress={"encrypt": egress},
        via=lambda peer: fault_proxy(peer, tamper=record_traffic),
    )
    client = proxies.connect()
    assert_echoes(client, MARKER)
    proxies.fault_proxy.reset_connections()
    assert_echoes(client, MARKER)
    assert [MARKER in data for data in recorded.values()] == [visible, visible]


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], lambda data: data + data],
    ids=["changed", "replayed"],
)
def test_corrupted_message_never_reaches_application(
    make_pair, start_server, fault_proxy, secret, corrupt
):
    large_chunk_counter = itertools.count(1)

    def corrupt_large_chunks(data, _):
        return corrupt(data) if len(data) > 3000 and next(large_chunk_counter) % 50 == 0 else data

    proxies = make_pair(
        start_server(), both=secret, via=lambda peer: fault_proxy(peer, tamper=corrupt_large_chunks)
    )
    with Load(proxies.address):
        wait_until(
            lambda: proxies.ingress.get_links()[0]["resumes"] >= 3, "three corrupted messages"
        )
    assert "failed authentication" in proxies.ingress.log + proxies.egress.log


def test_forced_rekey_under_load(make_pair, start_server, secret, workers):
    proxies = make_pair(start_server(), "tcp", workers, both={**secret, "rekey_after": "64K"})
    with Load(proxies.address):
        wait_until(lambda: proxies.egress.get_metric("link_rekeys_total") > 200, "200 rekeys")
    assert proxies.egress.get_metric("link_resumes_total") == 0


@pytest.mark.parametrize("order", [("ingress", "egress"), ("egress", "ingress")], ids="-".join)
def test_secret_rotation_under_load(make_pair, start_server, fault_proxy, tmp_path, workers, order):
    old, new = (write_secret(tmp_path / name).read_bytes() for name in ("old", "new"))
    files = {
        side: {
            "secret_file": replace_file(tmp_path / f"{side}-now", old),
            "old_secret_file": tmp_path / f"{side}-before",
        }
        for side in order
    }
    proxies = make_pair(start_server(), "tcp", workers, via=fault_proxy, **files)

    def update_file(side, key, content):
        proxy = getattr(proxies, side)
        count = proxy.log.count("credentials reloaded")
        replace_file(files[side][key], content)
        wait_until(lambda: proxy.log.count("credentials reloaded") > count, "the reload")

    with Load(proxies.address) as load:
        for side in order:
            update_file(side, "old_secret_file", old)
            update_file(side, "secret_file", new)
            proxies.fault_proxy.reset_connections()
            load.wait_for_progress()
        update_file("egress", "old_secret_file", b"")
        proxies.fault_proxy.reset_connections()


@pytest.mark.parametrize("side", ["ingress", "egress"])
def test_renewal_is_not_counted_as_failure(make_pair, start_server, authority, side):
    names = {"ingress": WEB, "egress": DB}
    proxies = make_pair(
        start_server(), **{item: authority.issue(item, names[item]) for item in names}
    )
    with Load(proxies.address) as load:
        authority.issue(side, names[side])
        for proxy in (proxies.ingress, proxies.egress):
            proxy.wait_for_log("authenticated again on a new TCP connection")
        load.wait_for_progress()
    for proxy in (proxies.ingress, proxies.egress):
        assert proxy.get_links(failovers=0, returns=0, resumes=1)
        assert "tcp failed" not in proxy.log and "returned to" not in proxy.log


def test_certificate_renewal_under_load_and_a_bad_file(
    make_pair, start_server, fault_proxy, authority
):
    files = authority.issue("db", DB)
    proxies = make_pair(
        start_server(), via=fault_proxy, ingress=authority.issue("web", WEB), egress=files
    )
    with Load(proxies.address) as load:
        replace_file(files["key_file"], b"truncated")
        proxies.egress.wait_for_log("keeping the previous credentials: key_file")
        proxies.fault_proxy.reset_connections()
        load.wait_for_progress()
        authority.issue("db", DB)
        proxies.egress.wait_for_log("credentials reloaded")
        proxies.fault_proxy.reset_connections()


def test_own_expired_certificate_is_logged(spawn_proxy, authority):
    spawn_proxy("stale", {"proxy": authority.issue("db", DB, days=-1)}).wait_for_log(
        "cert_file .* expired"
    )


def test_upcoming_expiry_is_reported_until_renewal(spawn_proxy, authority):
    files = authority.issue("db", DB, days=1 / 24)
    proxy = spawn_proxy("aging", {"proxy": files})
    proxy.wait_for_log(r"cert_file .* expires at \d{4}-.*Z; renew it")
    assert 3000 < proxy.get_metric("certificate_expiry_timestamp_seconds") - time.time() <= 3600
    assert proxy.get_metric("certificate_overdue") == 1
    authority.issue("db", DB, days=0.5, start_days=-0.01)
    wait_until(lambda: proxy.get_status()["certificate_overdue"] is False, "the renewal")
    assert proxy.get_status()["certificate_expiry"] > time.time() + 40000


def test_expiry_is_logged_when_it_occurs(spawn_proxy, authority):
    proxy = spawn_proxy("aging", {"proxy": authority.issue("db", DB, days=2 / 86400)})
    proxy.wait_for_log("cert_file .* has expired at .*, and peers will refuse it")


def test_not_yet_valid_certificate_does_not_replace_valid_one(make_pair, start_server, authority):
    proxies = make_pair(
        start_server(), ingress=authority.issue("web", WEB), egress=authority.issue("db", DB)
    )
    authority.issue("db", DB, days=2, start_days=0.5)
    proxies.egress.wait_for_log(
        "keeping the previous certificate: cert_file .* is not valid before"
    )
    proxies.ingress.stop()
    proxies.ingress.start()
    assert_echoes(proxies.connect())


def test_renewal_authenticates_links_again_under_load(make_pair, start_server, tmp_path, workers):
    old, new = CertificateAuthority(tmp_path, "old"), CertificateAuthority(tmp_path, "new")
    bundle = replace_file(tmp_path / "bundle", old.path.read_bytes() + new.path.read_bytes())
    proxies = make_pair(
        start_server(),
        "tcp",
        workers,
        ingress={**old.issue("web", WEB), "ca_file": bundle},
        egress={**old.issue("db", DB), "ca_file": bundle},
    )
    with Load(proxies.address), Load(proxies.address, reconnect=True) as load:
        for count, (label, name) in enumerate((("web", WEB), ("db", DB)), 1):
            new.issue(label, name)
            proxies.ingress.wait_for_links(workers, state="up", resumes=count)
            load.wait_for_progress()
    assert proxies.ingress.get_route()["resets"] == {}


def test_only_localhost_may_drain(spawn_proxy, close_at_teardown):
    proxy = spawn_proxy("meshed", {})
    connection = close_at_teardown(
        http.client.HTTPConnection(proxy.admin, source_address=("127.0.0.6", 0))
    )
    connection.request("POST", "/drain")
    assert connection.getresponse().status == 403 and not proxy.get_status()["draining"]
    assert proxy.query_admin("/drain", "POST")[0] == 200


def test_short_or_missing_secret_is_refused(tmp_path):
    path = tmp_path / "a.ini"
    path.write_text(f"[proxy]\nsecret_file = {tmp_path}/secret\n")
    missing = run_sidelane("run", path)
    assert missing.returncode == 2 and "a.ini:2: secret_file: cannot read" in missing.stderr
    assert run_sidelane("check", path).returncode == 0
    (tmp_path / "secret").write_text("hunter2\n")
    for command in ("run", "check"):
        result = run_sidelane(command, path)
        assert result.returncode == 2 and "too short" in result.stderr
        assert "hunter2" not in result.stderr


def test_secret_appears_in_no_output(make_pair, start_server, secret, close_at_teardown):
    proxies = make_pair(start_server(), both={**secret, "log_level": "debug", "log_streams": "on"})
    assert_echoes(close_at_teardown(connect(proxies.address)))
    for proxy in (proxies.ingress, proxies.egress):
        outputs = [
            proxy.log,
            proxy.query_admin("/status")[1],
            proxy.query_admin("/metrics")[1],
            run_sidelane("check", proxy.path).stdout,
        ]
        assert all(outputs)
        assert secret["secret_file"].read_text()[:16] not in "".join(outputs)
