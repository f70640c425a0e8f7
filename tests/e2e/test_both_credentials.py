"""A proxy that has both a secret and a certificate. The secret never grants an identity."""
import pytest

from harness import allocate_port, assert_echoes, assert_reset
from harness.certificates import CertificateAuthority, write_secret


@pytest.fixture
def secret(tmp_path):
    return {"secret_file": write_secret(tmp_path / "secret")}


@pytest.fixture
def both(secret, tmp_path):
    return {**secret, **CertificateAuthority(tmp_path, "ca").issue("proxy", "proxy.example")}


def test_certificates_are_preferred_and_identities_checked(make_pair, start_server, both):
    names = {"route": {"peer_identity": "proxy.example"}, "service": {"allow": "proxy.example"}}
    assert_echoes(make_pair(start_server(), both=both, **names).connect())


def test_allow_denies_peer_that_has_only_the_secret(make_pair, start_server, secret, both):
    pair = make_pair(start_server(), ingress=secret, egress=both)
    assert_echoes(pair.connect())
    pair.egress.config["service app"]["allow"] = "proxy.example, secret, s*"
    pair.egress.reload()
    assert_reset(pair.connect())
    assert pair.egress.get_service()["resets"] == {"denied": 1}


def test_only_explicit_peer_identity_rejects_peer_with_secret(
    make_pair, start_server, secret, both
):
    port = allocate_port()
    pair = make_pair(
        start_server(),
        ingress=both,
        egress={**secret, "listen": f"127.0.0.1:{port}"},
        route={"peer": f"localhost:{port}"},
    )
    assert_echoes(pair.connect())
    pair.ingress.config["route app"].update(peer_identity="localhost", connect_timeout="100ms")
    pair.ingress.reload()
    pair.ingress.wait_for_log("the peer uses secret_file")
    assert_reset(pair.connect())


def test_certificate_must_still_name_the_host(make_pair, start_server, both):
    port = allocate_port()
    certificate = {key: path for key, path in both.items() if key != "secret_file"}
    pair = make_pair(
        start_server(),
        ingress=both,
        egress={**certificate, "listen": f"127.0.0.1:{port}"},
        route={"peer": f"localhost:{port}", "connect_timeout": "200ms"},
        start=False,
    )
    pair.egress.start()
    pair.ingress.start().wait_for_log("the route expects 'localhost' ")
    assert_reset(pair.connect())


def test_secret_is_used_when_authorities_differ(make_pair, start_server, secret, both, tmp_path):
    other = {
        **secret,
        **CertificateAuthority(tmp_path, "other").issue("untrusted", "untrusted.example"),
    }
    pair = make_pair(start_server(), ingress=other, egress=both)
    assert_echoes(pair.connect())
    assert not pair.egress.get_links()[0]["identity"]


def test_wrong_secret_is_refused_and_logged_by_both_sides(make_pair, start_server, both, tmp_path):
    wrong = {"secret_file": write_secret(tmp_path / "wrong")}
    pair = make_pair(start_server(), ingress=wrong, egress=both, start=False)
    for proxy in [pair.egress.start(), pair.ingress.start()]:
        proxy.wait_for_log("the peer has a different secret")
    assert pair.egress.get_links() == []
