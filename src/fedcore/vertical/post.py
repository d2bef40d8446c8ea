"""Letters between parties, which the server carries and cannot read; and masks that cancel in a sum."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import msgpack
import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from numpy.typing import NDArray

from fedcore.errors import BadUpdate, FedcoreError
from fedcore.identity.signing import Identity
from fedcore.keystream import Keystream
from fedcore.messages import Advert
from fedcore.secure.keys import advertised, agreed, check_advert

Sealed = tuple[int, bytes]  # with the place of the other party


class Letter(NamedTuple):
    topic: str
    stream: int
    step: int
    data: bytes


class Post:
    """Its keys last for one session. Letters are numbered, so none can be dropped, repeated or moved."""

    def __init__(self, identity: Identity, occasion: str, secret: bytes = b"") -> None:
        """`secret` is one that the parties have shared by other means, if they have."""
        self._identity, self._occasion, self._secret = identity, occasion, secret
        self._key = X25519PrivateKey.generate()
        public = self._key.public_key().public_bytes_raw()
        signature = identity.sign(advertised(occasion, identity.name, 1, public, public))
        self.advert = Advert(identity.name, 1, public, public, identity.der, signature)
        self.outbox: list[Sealed] = []
        self._counts: Counter[tuple[int, int]] = Counter()
        self._masked: Counter[int] = Counter()

    def meet(self, adverts: Sequence[Advert]) -> None:
        for advert in adverts:
            check_advert(advert, self._occasion, self._identity.authority)
        self.parties = [advert.site for advert in adverts]
        if self.advert not in adverts or len(set(self.parties)) < len(adverts):
            raise BadUpdate("the server's list of parties is wrong")
        self.me = adverts.index(self.advert)
        self.others = [place for place in range(len(adverts)) if place != self.me]
        context = msgpack.packb([self._secret, [advert[:4] for advert in adverts]])
        self._keys = {
            place: hashlib.blake2b(context, key=agreed(self._key, adverts[place].post_key)).digest()
            for place in self.others
        }
        self._ciphers = {place: AESGCM(key[:32]) for place, key in self._keys.items()}

    def _nonce(self, sender: int, recipient: int) -> bytes:
        self._counts[sender, recipient] += 1
        return sender.to_bytes(4) + self._counts[sender, recipient].to_bytes(8)

    def send(self, to: int, topic: str, data: bytes, stream: int = 0, step: int = 0) -> None:
        content = msgpack.packb([topic, stream, step, data])
        self.outbox.append((to, self._ciphers[to].encrypt(self._nonce(self.me, to), content, None)))

    def open(self, sender: int, sealed: bytes) -> Letter:
        try:
            return Letter(
                *msgpack.unpackb(self._ciphers[sender].decrypt(self._nonce(sender, self.me), sealed, None))
            )
        except InvalidTag:
            raise FedcoreError(
                f"A letter from party {self.parties[sender]} cannot be opened. "
                "Check that all parties have the same --secret, or none."
            ) from None

    def mask(self, holder: int, count: int) -> NDArray[np.uint64]:
        """The masks of all parties but `holder` add up to zero, if each has made as many for it."""
        total, part = np.zeros((2, count), np.uint64)
        self._masked[holder] += 1
        for other in (place for place in self.others if place != holder):
            occasion = holder.to_bytes(4) + self._masked[holder].to_bytes(8)
            Keystream(hashlib.blake2s(occasion, key=self._keys[other][32:]).digest()).fill(
                part.view(np.uint8)
            )
            total += part if self.me < other else -part
        return total
