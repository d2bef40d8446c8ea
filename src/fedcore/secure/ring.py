"""Numbers as integers that wrap round, so that a mask can hide them completely.

A model's change takes 32 bits a weight. Whatever else is summed takes lanes of 64 bits, and is exact.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedcore.errors import BadUpdate
from fedcore.keystream import CHUNK_BYTES, Keystream
from fedcore.layout import DTYPES, Tensors
from fedcore.wire.frames import Specs

LEVELS = 2**31 - 2**16  # on each side of zero; the rest is room for every site's rounding
# A float is cut into digits, each in a lane of its own with room for the carries of 2**15 sites.
DIGIT_BITS, DIGITS, LOWEST_BIT = 48, 10, -144
LARGEST = 1e100

Buffer = NDArray[np.uint8]
Lanes = NDArray[np.uint32] | NDArray[np.uint64]
_UNITS = np.exp2(LOWEST_BIT + DIGIT_BITS * np.arange(DIGITS))[::-1]


class Ring:
    def __init__(self, size: int, specs: Specs) -> None:
        """`size` weights, and the tensors of `specs`."""
        self.size, self._specs = size, dict(sorted(specs.items()))
        self._lanes = [
            math.prod(shape) * (DIGITS if DTYPES[dtype].is_floating_point else 1)
            for dtype, shape in self._specs.values()
        ]
        self._exact_bytes = 8 * (sum(self._lanes) + 1)  # one more stays zero, to show that masks cancelled
        self.nbytes = self._exact_bytes + 4 * size

    def encode(self, values: Tensor, scale: float, sums: Tensors, *, truncate: bool = False) -> Buffer:
        """`values` times `scale` must add up, over all sites, to between -1 and 1."""
        buffer = np.zeros(self.nbytes, np.uint8)
        exact, narrow = self._parts(buffer)
        for name, lanes in zip(
            self._specs, np.split(exact.view(np.int64), np.cumsum(self._lanes)), strict=False
        ):
            flat = sums[name].flatten()
            lanes[:] = _digits(flat.double().numpy()) if flat.is_floating_point() else flat.numpy()
        parts = torch.from_numpy(narrow.view(np.int32)).split(CHUNK_BYTES // 4)
        for part, own in zip(parts, values.split(CHUNK_BYTES // 4), strict=True):
            scaled = own.to(torch.float64, copy=True).mul_(scale * LEVELS).clamp_(-LEVELS, LEVELS)
            part.copy_(scaled if truncate else scaled.round_())
        return buffer

    def decode(self, buffer: Buffer) -> tuple[Tensor, Tensors]:
        exact, narrow = self._parts(buffer)
        *parts, check = np.split(exact.view(np.int64), np.cumsum(self._lanes))
        if check[0]:
            raise BadUpdate("the masks did not cancel, so some site did not follow the protocol")
        sums = {
            name: torch.from_numpy(_joined(lanes) if DTYPES[dtype].is_floating_point else lanes).view(shape)
            for (name, (dtype, shape)), lanes in zip(self._specs.items(), parts, strict=True)
        }
        return torch.from_numpy(narrow.view(np.int32) / LEVELS), sums

    def add(self, total: Buffer, other: Buffer) -> None:
        for own, theirs in zip(self._parts(total), self._parts(other), strict=True):
            np.add(own, theirs, out=own)

    def mask(self, buffer: Buffer, masks: Iterable[tuple[bytes, bool]]) -> None:
        """Each mask is a key, and whether it is added or taken away."""
        streams = [(Keystream(key), np.add if is_added else np.subtract) for key, is_added in masks]
        scratch = np.empty(CHUNK_BYTES, np.uint8)
        for chunk in self._chunks(buffer):
            random = scratch[: chunk.nbytes]
            lanes = random.view(chunk.dtype)
            for stream, apply in streams:
                stream.fill(random)
                apply(chunk, lanes, out=chunk)

    def _parts(self, buffer: Buffer) -> tuple[Lanes, Lanes]:
        return buffer[: self._exact_bytes].view(np.uint64), buffer[self._exact_bytes :].view(np.uint32)

    def _chunks(self, buffer: Buffer) -> Iterator[Lanes]:
        for part in self._parts(buffer):
            step = CHUNK_BYTES // part.itemsize
            yield from (part[start : start + step] for start in range(0, len(part), step))


def _digits(values: NDArray[np.float64]) -> NDArray[np.int64]:
    left, digits = np.nan_to_num(values).clip(-LARGEST, LARGEST), []
    for unit in _UNITS:
        digits.append(np.trunc(left / unit))
        left -= digits[-1] * unit
    return np.concatenate(digits).astype(np.int64)


def _joined(digits: NDArray[np.int64]) -> NDArray[np.float64]:
    total: NDArray[np.float64] = (digits.reshape(DIGITS, -1) * _UNITS[:, None]).sum(axis=0)
    return total
