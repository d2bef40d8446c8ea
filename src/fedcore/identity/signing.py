"""Statements signed with the keys behind the certificates, which anyone with the authority's can check."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import orjson
from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, padding, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID

from fedcore.errors import BadUpdate, Refused
from fedcore.identity import certificates
from fedcore.identity.certificates import PrivateKey, site_of


def statement(kind: str, content: Any) -> bytes:
    """The prefix keeps a signature from standing for anything else, such as a TLS handshake."""
    return b"fedcore " + kind.encode() + b" " + orjson.dumps(content, option=orjson.OPT_SORT_KEYS)


def der(certificate: x509.Certificate) -> bytes:
    return certificate.public_bytes(serialization.Encoding.DER)


def _scheme(key: object) -> tuple[Any, ...]:
    if isinstance(key, rsa.RSAPrivateKey | rsa.RSAPublicKey):
        return padding.PSS(padding.MGF1(hashes.SHA256()), padding.PSS.DIGEST_LENGTH), hashes.SHA256()
    is_curve = isinstance(key, ec.EllipticCurvePrivateKey | ec.EllipticCurvePublicKey)
    return (ec.ECDSA(hashes.SHA256()),) if is_curve else ()


@lru_cache(maxsize=16)
def _key_in(certificate: bytes) -> Any:
    return x509.load_der_x509_certificate(certificate).public_key()


def is_signed(certificate: bytes, content: bytes, signature: bytes) -> bool:
    try:
        return _is_signed(_key_in(certificate), content, signature)
    except (ValueError, UnsupportedAlgorithm):
        return False


def _is_signed(key: Any, content: bytes, signature: bytes) -> bool:
    try:
        key.verify(signature, content, *_scheme(key))
    except (InvalidSignature, TypeError, AttributeError):  # the last two: a kind of key that we never use
        return False
    return True


def is_issued(certificate: x509.Certificate, issuer: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(issuer)
    except (InvalidSignature, ValueError, TypeError):
        return False
    return True


def _allows(certificate: x509.Certificate, use: x509.ObjectIdentifier) -> bool:
    return all(use in e.value for e in certificate.extensions if isinstance(e.value, x509.ExtendedKeyUsage))


def is_authority(certificate: x509.Certificate) -> bool:
    return any(isinstance(e.value, x509.BasicConstraints) and e.value.ca for e in certificate.extensions)


def may_serve(certificate: x509.Certificate) -> bool:
    return _allows(certificate, ExtendedKeyUsageOID.SERVER_AUTH)


class Authority:
    def __init__(self, issuers: Sequence[x509.Certificate]) -> None:
        self.issuers = issuers
        self._key_of = lru_cache(maxsize=2**14)(self._vouched_key)

    def has_issued(self, certificate: x509.Certificate) -> bool:
        return any(is_issued(certificate, issuer) for issuer in self.issuers)

    def verify_site(self, site: str, certificate: bytes, content: bytes, signature: bytes) -> None:
        """Raises BadUpdate."""
        if not _is_signed(self._key_of(site, certificate), content, signature):
            raise BadUpdate(f"a signature is not site {site}'s")

    def _vouched_key(self, site: str, encoded: bytes) -> Any:
        try:
            certificate = x509.load_der_x509_certificate(encoded)
            is_a_sites = _allows(certificate, ExtendedKeyUsageOID.CLIENT_AUTH)  # and not the server's
            if is_a_sites and site_of(certificate) == site and self.has_issued(certificate):
                return certificate.public_key()
        except (ValueError, UnsupportedAlgorithm, Refused):
            pass
        raise BadUpdate(
            f"site {site}'s certificate is not for a site of that name, or its issuer is not in ca.crt"
        )


class Identity:
    def __init__(
        self, name: str, key: PrivateKey, certificate: x509.Certificate, authority: Authority
    ) -> None:
        """`authority` is that of the sites."""
        self.name, self._key, self.der, self.authority = name, key, der(certificate), authority

    def sign(self, content: bytes) -> bytes:
        return self._key.sign(content, *_scheme(self._key))


class Throwaways:
    """Identities for a simulation. Ed25519's signatures are all of one length, so byte counts repeat."""

    def __init__(self) -> None:
        self._key = ed25519.Ed25519PrivateKey.generate()
        self._issuer = certificates.make_authority(self._key, "simulation", days=1)
        self._authority = Authority([self._issuer])

    def __call__(self, name: str, hosts: Sequence[str] = ()) -> Identity:
        key = ed25519.Ed25519PrivateKey.generate()
        certificate = certificates.make_leaf(self._issuer, self._key, name, key.public_key(), 1, hosts)
        return Identity(name, key, certificate, self._authority)
