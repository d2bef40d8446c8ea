"""Whole numbers as tightly packed bits, and reading them back from bytes that may hold anything."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fedcore.errors import BadUpdate

Bytes = NDArray[np.uint8]
Array = NDArray[Any]


def joined(*parts: Array | np.generic) -> Bytes:
    return np.concatenate([np.ravel(part).view(np.uint8) for part in parts])


def packed(numbers: Array, width: int) -> Bytes:
    """The lowest bit of every number, then the next, and so on. Each such plane is padded to a whole byte."""
    planes = np.empty((width, math.ceil(len(numbers) / 8)), np.uint8)
    for bit, plane in enumerate(planes):
        plane[:] = np.packbits(numbers & (1 << bit) != 0)
    return planes.ravel()


def packed_places(places: Array, size: int) -> Bytes:
    """Rising places among `size`, as a Rice code of their gaps: the low bits, then the rest in unary."""
    gaps, width = np.diff(places, prepend=-1) - 1, _rice_width(len(places), size)
    ends = np.cumsum((gaps >> width) + 1)
    unary = np.zeros(ends[-1] if len(ends) else 0, bool)
    unary[ends - 1] = True
    return joined(packed(gaps, width), np.packbits(unary))


def _rice_width(count: int, size: int) -> int:
    return (size // max(count, 1) * 3 // 4 or 1).bit_length() - 1


class Reader:
    """Raises BadUpdate where the bytes are not what is asked for, before allocating for them."""

    def __init__(self, data: Bytes) -> None:
        self.left = data

    def take(self, dtype: DTypeLike, count: int) -> Array:
        if (size := count * np.dtype(dtype).itemsize) > len(self.left):
            raise BadUpdate("its encoding is cut short")
        taken, self.left = self.left[:size], self.left[size:]
        return taken.view(dtype)

    def last(self, dtype: DTypeLike, count: int) -> Array:
        taken = self.take(dtype, count)
        self.end()
        return taken

    def end(self) -> None:
        if len(self.left):
            raise BadUpdate("its encoding is too long")

    def numbers(self, count: int, width: int) -> Array:
        """The inverse of `packed`."""
        planes = [self.take(np.uint8, math.ceil(count / 8)) for _ in range(width)]
        numbers: Array = np.zeros(count, np.uint8 if width <= 8 else np.int64)
        for plane in reversed(planes):
            numbers += numbers
            numbers |= np.unpackbits(plane, count=count)
        return numbers

    def places(self, count: int, size: int) -> Array:
        """The inverse of `packed_places`. They come last."""
        low = self.numbers(count, width := _rice_width(count, size))
        if len(self.left) > (count + (size >> width)) // 8 + 1:
            raise BadUpdate("its encoding is too long")
        ends = np.flatnonzero(np.unpackbits(self.take(np.uint8, len(self.left))).view(bool))
        if len(ends) == count:
            places: Array = np.cumsum(((np.diff(ends, prepend=-1) - 1) << width) + low + 1) - 1
            if not count or places[-1] < size:
                return places
        raise BadUpdate("its encoding names entries that the model does not have")
