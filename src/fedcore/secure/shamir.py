"""Shamir's secret sharing, for keys of 32 bytes. Share number `n` is the polynomial's value at `n + 1`."""

import math
import secrets
from collections.abc import Mapping
from functools import lru_cache

from fedcore.keystream import KEY_BYTES

PRIME = 2**256 + 297
SHARE_BYTES = 33


def split(secret: bytes, count: int, threshold: int) -> list[bytes]:
    coefficients = [*(secrets.randbelow(PRIME) for _ in range(threshold - 1)), int.from_bytes(secret)]
    shares = []
    for point in range(1, count + 1):
        value = 0
        for coefficient in coefficients:
            value = value * point + coefficient
        shares.append((value % PRIME).to_bytes(SHARE_BYTES))
    return shares


def combine(shares: Mapping[int, bytes], threshold: int) -> bytes:
    numbers = tuple(sorted(shares)[:threshold])
    terms = zip(numbers, _weights(numbers), strict=True)
    secret = sum(int.from_bytes(shares[number]) * weight for number, weight in terms) % PRIME
    return secret.to_bytes(SHARE_BYTES)[-KEY_BYTES:]


@lru_cache(maxsize=256)
def _weights(numbers: tuple[int, ...]) -> list[int]:
    """Lagrange's, for the value at zero."""
    return [
        math.prod(other + 1 for other in numbers if other != own)
        * pow(math.prod(other - own for other in numbers if other != own), -1, PRIME)
        % PRIME
        for own in numbers
    ]
