"""Generates secrets and certificates for a test."""
import datetime
import secrets

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def replace_file(path, data):
    """Replaces `path` atomically, as Kubernetes updates a mounted Secret."""
    temporary = path.with_suffix(".new")
    temporary.write_bytes(data)
    temporary.replace(path)
    return path


def write_secret(path):
    return replace_file(path, secrets.token_hex(32).encode() + b"\n")


class CertificateAuthority:
    def __init__(self, directory, name):
        self._directory = directory
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
        self.path = replace_file(
            directory / f"{name}.pem",
            self._sign_certificate(
                self._name, self._key, x509.BasicConstraints(ca=True, path_length=None), 1
            ),
        )

    def issue(self, label, *names, days=1, start_days=-2):
        """Issues a certificate for the DNS and URI `names` and returns its [proxy] keys. It is
        valid from `start_days` until `days` after the current time."""
        key = ec.generate_private_key(ec.SECP256R1())
        alternative_names = x509.SubjectAlternativeName(
            [
                (x509.UniformResourceIdentifier if ":" in name else x509.DNSName)(name)
                for name in names
            ]
        )
        subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, label)])
        key_pem = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        return {
            "cert_file": replace_file(
                self._directory / f"{label}.crt",
                self._sign_certificate(subject, key, alternative_names, days, start_days),
            ),
            "key_file": replace_file(self._directory / f"{label}.key", key_pem),
            "ca_file": self.path,
        }

    def _sign_certificate(self, subject, key, extension, days, start_days=-2):
        now = datetime.datetime.now(datetime.timezone.utc)
        return (
            x509.CertificateBuilder()
            .subject_name(subject)
            .issuer_name(self._name)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now + datetime.timedelta(days=start_days))
            .not_valid_after(now + datetime.timedelta(days=days))
            .add_extension(extension, critical=False)
            .sign(self._key, hashes.SHA256())
            .public_bytes(serialization.Encoding.PEM)
        )
