"""The server's half of a secure sum. It carries letters between sites, and removes the masks at the end."""

from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from torch import Tensor

from fedcore.errors import BadUpdate
from fedcore.layout import Tensors
from fedcore.messages import Advert, Phase, Step, Turn
from fedcore.secure import shamir
from fedcore.secure.graph import neighbours_of, threshold_for
from fedcore.secure.keys import pair_mask
from fedcore.secure.ring import Buffer, Ring

# Puts a step to each site. Yields those that answer, with an upload of the ring's size in the phase "mask".
Ask = Callable[[Mapping[str, Step]], AsyncIterator[tuple[str, Turn, Buffer | None]]]
Compute = Callable[[Callable[[], Any]], Awaitable[Any]]


class Total(NamedTuple):
    sites: list[str]  # whose terms are in it
    values: Tensor  # from -1 to 1, as a share of the bound
    sums: Tensors


class SecureSum:
    def __init__(
        self,
        ring: Ring,
        adverts: Mapping[str, Advert],
        minimum: int,
        occasion: str,
        ask: Ask,
        compute: Compute,
    ) -> None:
        if len(adverts) < minimum:
            raise BadUpdate(f"a secure sum needs {minimum} sites, and had {len(adverts)}")
        self._ring, self._adverts, self._ask, self._compute = ring, adverts, ask, compute
        self._neighbours = neighbours_of(sorted(adverts), minimum, occasion)
        self._threshold = threshold_for(len(next(iter(self._neighbours.values()))), minimum)
        self._total = np.zeros(ring.nbytes, np.uint8)

    async def run(self, weights: Mapping[str, float] | None = None, bound: float = 1.0) -> Total:
        """The weights add up to at most 1. Raises BadUpdate if too many sites drop out."""
        weights = weights or dict.fromkeys(self._adverts, 1 / len(self._adverts))
        shared = await self._phase(
            {
                site: Step(
                    phase="share",
                    adverts=tuple(self._adverts[name] for name in others),
                    weights=tuple(weights[name] for name in (site, *others)),
                    bound=bound,
                    threshold=self._threshold,
                )
                for site, others in self._neighbours.items()
            }
        )
        masked = await self._phase(self._delivered("mask", shared))
        confirmed = await self._phase(self._delivered("confirm", masked))
        unmasked = await self._phase(self._delivered("unmask", confirmed))
        await self._compute(partial(self._unmask, shared.keys() - masked.keys(), masked, confirmed, unmasked))
        return Total(sorted(masked), *await self._compute(partial(self._ring.decode, self._total)))

    async def _phase(self, steps: Mapping[str, Step]) -> dict[str, Turn]:
        turns = {}
        async for site, turn, upload in self._ask(steps):
            turns[site] = turn
            if upload is not None:
                await self._compute(partial(self._ring.add, self._total, upload))
            del upload
        if len(turns) < self._threshold:
            raise self._too_few(len(turns))
        return turns

    def _too_few(self, left: int) -> BadUpdate:
        return BadUpdate(f"a secure sum needs {self._threshold} sites to stay to its end, and {left} did")

    def _delivered(self, phase: Phase, turns: Mapping[str, Turn]) -> dict[str, Step]:
        boxes: dict[str, list[tuple[str, bytes]]] = {site: [] for site in turns}
        for sender in sorted(turns):
            letters = dict(turns[sender].letters)
            for name in self._neighbours[sender]:
                if name in boxes and name in letters:
                    boxes[name].append((sender, letters[name]))
        return {site: Step(phase=phase, letters=tuple(box)) for site, box in sorted(boxes.items())}

    def _unmask(
        self,
        dropped: set[str],
        masked: Mapping[str, Turn],
        confirmed: Mapping[str, Turn],
        unmasked: Mapping[str, Turn],
    ) -> None:
        masks = [(key, False) for key in self._recovered(set(masked), unmasked).values()]
        for site, secret in self._recovered(dropped, confirmed).items():
            key = X25519PrivateKey.from_private_bytes(secret)  # so its halves of the pairs can be put in
            masks += [pair_mask(site, key, self._adverts[n]) for n in self._neighbours[site] if n in masked]
        self._ring.mask(self._total, masks)

    def _recovered(self, owners: set[str], turns: Mapping[str, Turn]) -> dict[str, bytes]:
        revealed: dict[str, dict[str, bytes]] = defaultdict(dict)
        for holder, turn in turns.items():
            for owner, share in turn.revealed:
                revealed[owner][holder] = share
        secrets = {}
        for owner in owners:
            holders = enumerate([owner, *self._neighbours[owner]])
            shares = {number: revealed[owner][name] for number, name in holders if name in revealed[owner]}
            if len(shares) < self._threshold:
                raise self._too_few(len(shares))
            secrets[owner] = shamir.combine(shares, self._threshold)
        return secrets
