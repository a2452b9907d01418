"""A certificate for the hub, for SDKs that send a token only over HTTPS."""

import datetime
import functools
import ipaddress
import ssl

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.fakes import network


def ca_file(owner="fake clouds", address=network.HUB):
    """The certificate, which signs itself. Its key lies beside it, as key.pem."""
    return _certificate_of(owner, address)


@functools.cache
def _certificate_of(owner, address):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, owner)])
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
    hosts = [x509.IPAddress(ipaddress.ip_address(host)) for host in (address, "127.0.0.1")]
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + 30 * day)
        .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, folder = serialization.Encoding.PEM, network.scratch("tls")
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / "key.pem").write_bytes(secret)
    (folder / "ca.pem").write_bytes(certificate.public_bytes(pem))
    return folder / "ca.pem"


def server_context(owner="fake clouds"):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(ca_file(owner), ca_file(owner).with_name("key.pem"))
    return context


def trust_store():
    """The files that make a machine trust the hub, by path."""
    paths = ("/etc/ssl/certs/ca-certificates.crt", "/usr/lib/ssl/cert.pem")
    return dict.fromkeys(paths, ca_file().read_text())
