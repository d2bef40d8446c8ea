"""A site's half of a secure sum. It believes nothing that the server says without checking it."""

import os
import struct
from collections.abc import Generator, Iterable, Mapping
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from fedcore.errors import BadUpdate
from fedcore.identity.signing import Identity
from fedcore.keystream import KEY_BYTES
from fedcore.messages import PHASES, Advert, Letters, Step, Turn
from fedcore.secure import shamir
from fedcore.secure.graph import threshold_for
from fedcore.secure.keys import advertised, agreed, check_advert, pair_mask
from fedcore.secure.ring import Buffer
from fedcore.secure.terms import Term

MOST_UNEVEN = 8  # a site's weight over a neighbour's, beyond what their rows explain


class Answered(NamedTuple):
    turn: Turn
    masked: Buffer | None = None


class Masker:
    """It holds one term at a time, and lets it into one sum."""

    def __init__(self, run: str, identity: Identity, minimum: int) -> None:
        self._run, self._identity, self._minimum, self._site = run, identity, minimum, identity.name
        self._session: Generator[Answered, Step, None] | None = None

    def hold(self, term: Term, rows: int) -> Turn:
        self._session, self._phases = self._take_part(term, rows), iter(PHASES)
        return next(self._session).turn

    def answer(self, step: Step) -> Answered:
        """Raises BadUpdate, after which the term is gone."""
        session, self._session = self._session, None
        if session is None or step.phase != next(self._phases, None):
            raise BadUpdate("it holds nothing for that step of a secure sum")
        answered, self._session = session.send(step), session
        return answered

    def _take_part(self, term: Term, rows: int) -> Generator[Answered, Step, None]:
        mask_key, post_key = X25519PrivateKey.generate(), X25519PrivateKey.generate()
        keys = mask_key.public_key().public_bytes_raw(), post_key.public_key().public_bytes_raw()
        signature = self._identity.sign(advertised(self._run, self._site, rows, *keys))
        terms = yield Answered(Turn(advert=Advert(self._site, rows, *keys, self._identity.der, signature)))

        self._check(terms, rows)
        post, threshold = _Post(self._site, post_key, terms), terms.threshold
        holders = [self._site, *(advert.site for advert in terms.adverts)]

        def shares_of(secret: bytes) -> dict[str, bytes]:
            return dict(zip(holders, shamir.split(secret, len(holders), threshold), strict=True))

        step = yield Answered(
            Turn(letters=post.sealed(0, shares_of(mask_key.private_bytes_raw()), holders[1:]))
        )

        key_shares, own_mask = post.opened(0, step.letters, holders[1:]), os.urandom(KEY_BYTES)
        pairs = [
            pair_mask(self._site, mask_key, other) for other in terms.adverts if other.site in key_shares
        ]
        masked = term.encoded(terms)
        term.ring.mask(masked, [(own_mask, True), *pairs])
        del term
        # Only those whose masks are in the upload can help to remove its own.
        own_shares = shares_of(own_mask)
        step = yield Answered(Turn(letters=post.sealed(1, own_shares, key_shares)), masked)

        del masked
        mask_shares = post.opened(1, step.letters, key_shares)
        of_the_dropped = tuple(item for item in key_shares.items() if item[0] not in mask_shares)
        vows = post.sealed(2, dict.fromkeys(mask_shares, b""), mask_shares)  # never to give away their keys
        step = yield Answered(Turn(letters=vows, revealed=of_the_dropped))

        post.opened(2, step.letters, mask_shares)
        yield Answered(Turn(revealed=(*mask_shares.items(), (self._site, own_shares[self._site]))))

    def _check(self, terms: Step, rows: int) -> None:
        names = {self._site, *(advert.site for advert in terms.adverts)}
        if not len(names) == len(terms.adverts) + 1 == len(terms.weights):
            raise BadUpdate("the group of a secure sum names a site twice, or lacks weights")
        if not threshold_for(len(terms.adverts), self._minimum) <= terms.threshold <= len(names):
            raise BadUpdate(f"the server would unmask fewer than {self._minimum} sites, or a minority")
        for advert, weight in zip(terms.adverts, terms.weights[1:], strict=True):
            check_advert(advert, self._run, self._identity.authority)
            if terms.weights[0] > 1.001 * MOST_UNEVEN * weight * max(1, rows / advert.rows):
                raise BadUpdate("the weights of a secure sum would single out this site")


class _Post:
    """Letters through the server. Each is bound to what its sender was told, so all must be told the same."""

    def __init__(self, site: str, key: X25519PrivateKey, terms: Step) -> None:
        self._site, self._threshold = site, terms.threshold
        self._ciphers = {advert.site: AESGCM(agreed(key, advert.post_key)) for advert in terms.adverts}
        self._told = {
            name: struct.pack("<ddq", weight, terms.bound, terms.threshold)
            for name, weight in zip([site, *self._ciphers], terms.weights, strict=True)
        }

    def sealed(self, number: int, contents: Mapping[str, bytes], recipients: Iterable[str]) -> Letters:
        told = self._told[self._site]
        return tuple(
            (name, self._ciphers[name].encrypt(_nonce(number, self._site, name), contents[name], told))
            for name in recipients
        )

    def opened(self, number: int, letters: Letters, senders: Iterable[str]) -> dict[str, bytes]:
        if (by_sender := dict(letters)).keys() - set(senders):
            raise BadUpdate("a secure sum brought a letter from a stranger")
        if len(by_sender) + 1 < self._threshold:
            raise BadUpdate(f"fewer than {self._threshold} sites are left in a secure sum")
        try:
            return {
                name: self._ciphers[name].decrypt(_nonce(number, name, self._site), letter, self._told[name])
                for name, letter in by_sender.items()
            }
        except InvalidTag:
            raise BadUpdate(
                "a letter in a secure sum was altered, or its sender was told otherwise"
            ) from None


def _nonce(number: int, sender: str, recipient: str) -> bytes:
    return bytes([number, sender < recipient]).ljust(12, b"\0")
