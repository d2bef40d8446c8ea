"""The keys that two sites agree on, for one sum."""

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedcore.errors import BadUpdate
from fedcore.identity.signing import Authority, statement
from fedcore.keystream import KEY_BYTES
from fedcore.messages import Advert


def agreed(own: X25519PrivateKey, other: bytes) -> bytes:
    try:
        secret = own.exchange(X25519PublicKey.from_public_bytes(other))
    except ValueError:
        raise BadUpdate("a key for secure aggregation is unusable") from None
    return HKDF(SHA256(), KEY_BYTES, salt=None, info=b"fedcore secure sum").derive(secret)


def pair_mask(site: str, own: X25519PrivateKey, other: Advert) -> tuple[bytes, bool]:
    """One of the two adds it, and the other takes it away."""
    return agreed(own, other.mask_key), site < other.site


def advertised(run: str, site: str, rows: int, mask_key: bytes, post_key: bytes) -> bytes:
    return statement("advert", [run, site, rows, mask_key.hex(), post_key.hex()])


def check_advert(advert: Advert, run: str, authority: Authority) -> None:
    authority.verify_site(advert.site, advert.certificate, advertised(run, *advert[:4]), advert.signature)
