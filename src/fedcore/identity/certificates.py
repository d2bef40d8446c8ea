"""Making and reading X.509 certificates, with the extensions that strict verification demands."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedcore.errors import Refused
from fedcore.identity.names import ip_address, site_id

PrivateKey = ec.EllipticCurvePrivateKey | ed25519.Ed25519PrivateKey | rsa.RSAPrivateKey
PublicKey = ec.EllipticCurvePublicKey | ed25519.Ed25519PublicKey | rsa.RSAPublicKey

CLOCK_SKEW = timedelta(hours=1)
MAX_FILE_BYTES = 1 << 20


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def name_of(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def make_authority(key: PrivateKey, name: str, days: float) -> x509.Certificate:
    builder = _builder(name, key.public_key(), days, is_authority=True).issuer_name(name_of(name))
    return builder.sign(key, hash_for(key))


def make_leaf(
    authority: x509.Certificate,
    key: PrivateKey,
    name: str,
    public: PublicKey,
    days: float,
    hosts: Sequence[str] = (),
) -> x509.Certificate:
    """With `hosts` it is a server's certificate, otherwise a site's. Neither can stand in for the other."""
    purpose = ExtendedKeyUsageOID.SERVER_AUTH if hosts else ExtendedKeyUsageOID.CLIENT_AUTH
    builder = (
        _builder(name, public, days, is_authority=False)
        .issuer_name(authority.subject)
        .add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key()), critical=False)
    )
    if hosts:
        builder = builder.add_extension(x509.SubjectAlternativeName(map(_host_name, hosts)), critical=False)
    return builder.sign(key, hash_for(key))


def _builder(name: str, public: PublicKey, days: float, *, is_authority: bool) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(name_of(name))
        .public_key(public)
        .serial_number(x509.random_serial_number() | 1 << 158)  # always of one length
        .not_valid_before(now - CLOCK_SKEW)
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
    )


def _host_name(host: str) -> x509.GeneralName:
    if address := ip_address(host):
        return x509.IPAddress(address)
    if not re.fullmatch(r"[\w-]{1,63}(\.[\w-]{1,63})*", host):
        raise Refused(f"{host!r} is not a host name or an IP address. Give the port separately, with --port.")
    return x509.DNSName(host.encode("idna").decode())


def hash_for(key: PrivateKey) -> hashes.SHA256 | None:
    return None if isinstance(key, ed25519.Ed25519PrivateKey) else hashes.SHA256()


def pem(*items: x509.Certificate | x509.CertificateSigningRequest) -> str:
    return "".join(item.public_bytes(serialization.Encoding.PEM).decode() for item in items)


def key_pem(key: PrivateKey) -> str:
    plain = serialization.NoEncryption()
    return key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, plain).decode()


def read_file(path: Path, most: int = MAX_FILE_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(most)
    except OSError as error:
        raise Refused(f"Cannot read {path}: {error.strerror}.") from None


def read_certificates(path: Path) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(read_file(path))
    except ValueError:
        raise Refused(
            f"{path} holds no readable certificate in PEM form (-----BEGIN CERTIFICATE-----). "
            "Copy the file again unchanged, or convert it with openssl."
        ) from None


def read_key(path: Path) -> PrivateKey:
    try:
        key = serialization.load_pem_private_key(read_file(path), password=None)
    except TypeError:
        raise Refused(f"{path} has a passphrase. Remove it: openssl pkey -in {path} -out NEW.key") from None
    except ValueError:
        raise Refused(f"{path} holds no private key in PEM form. Copy the file again unchanged.") from None
    if not isinstance(key, PrivateKey):
        raise Refused(f"The key in {path} cannot sign. Use an RSA, ECDSA or Ed25519 key.")
    return key


def site_of(signed: x509.Certificate | x509.CertificateSigningRequest) -> str:
    """A site is who its certificate's common name says."""
    names = signed.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
    if len(names) != 1:
        raise Refused("A site's certificate needs exactly one common name (CN), which is the site's id.")
    return site_id(str(names[0].value))


def hosts_of(certificate: x509.Certificate) -> list[str]:
    names = (e.value for e in certificate.extensions if isinstance(e.value, x509.SubjectAlternativeName))
    return [str(name.value) for name in next(names, ())]


def has_expired(certificate: x509.Certificate) -> bool:
    return certificate.not_valid_after_utc < datetime.now(UTC)
