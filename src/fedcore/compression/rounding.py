"""Codecs that send every entry, in fewer bits."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field

from fedcore.compression.bits import Bytes, Reader, joined, packed
from fedcore.compression.codec import CODECS, Codec, Random, Values
from fedcore.errors import BadUpdate
from fedcore.layout import allocate

Block = Annotated[int, Field(ge=8, le=2**16)]
TINY = float(np.finfo(np.float32).tiny)


@CODECS.register("fp16")
@dataclass(kw_only=True)
class Half(Codec):
    """Half precision, scaled so that a small update does not vanish. Half the bytes, at no real loss."""

    dtype: ClassVar = torch.float16

    feedback: bool = False
    both: bool = False

    def encode(self, values: Values, random: Random) -> Bytes:
        low, high = torch.from_numpy(values).aminmax()
        scale = max(TINY, 2.0 ** (math.frexp(max(-low, high))[1] - 15))  # a power of two, so it is exact
        halves = allocate(self.dtype, len(values)).copy_(torch.from_numpy(values * np.float32(1 / scale)))
        return joined(np.float32(scale), halves.view(torch.int16).numpy())

    def decode(self, reader: Reader, size: int) -> Values:
        (scale,), values = reader.take(np.float32, 1), np.empty(size, np.float32)
        torch.from_numpy(values).copy_(torch.from_numpy(reader.last(np.int16, size)).view(self.dtype))
        values *= scale
        return values


@CODECS.register("bf16")
class Brain(Half):
    """bfloat16: half the bytes, with the range of float32 and less precision than fp16."""

    dtype = torch.bfloat16


@CODECS.register("int8")
@dataclass(kw_only=True)
class Int8(Codec):
    """The nearest of 255 levels, with a scale for each block. A quarter of the bytes, at almost no loss."""

    block: Block = 512
    feedback: bool = False
    both: bool = False

    def encode(self, values: Values, random: Random) -> Bytes:
        blocks = _in_blocks(values, self.block)
        scales = np.maximum(blocks.max(axis=1), -blocks.min(axis=1)).clip(min=127 * TINY) / 127
        blocks /= scales[:, None]
        return joined(scales, np.rint(blocks, out=blocks).ravel()[: len(values)].astype(np.int8))

    def decode(self, reader: Reader, size: int) -> Values:
        scales = reader.take(np.float32, math.ceil(size / self.block))
        blocks = _in_blocks(reader.last(np.int8, size), self.block)
        blocks *= scales[:, None]
        return blocks.ravel()[:size]


@CODECS.register("qsgd")
@dataclass(kw_only=True)
class Qsgd(Codec):
    """Rounds at random to shares of each block's length, so without bias (Alistarh et al. 2017).
    For sites that should keep no state."""

    levels: Annotated[int, Field(ge=1, le=127)] = 7  # on each side of zero
    block: Block = 512

    def encode(self, values: Values, random: Random) -> Bytes:
        blocks = _in_blocks(values, self.block)
        lengths = np.sqrt(np.einsum("ij,ij->i", blocks, blocks, dtype=np.float64)).astype(np.float32)
        if not np.isfinite(lengths).all():
            raise OverflowError
        blocks *= (self.levels / lengths.clip(min=self.levels * TINY))[:, None]
        steps = blocks.ravel()[: len(values)]
        steps += random.random(len(values), np.float32)
        steps += self.levels
        numbers = steps.clip(0, 2 * self.levels, out=steps).astype(np.uint8)
        return joined(lengths, packed(numbers, (2 * self.levels).bit_length()))

    def decode(self, reader: Reader, size: int) -> Values:
        lengths = reader.take(np.float32, math.ceil(size / self.block))
        numbers = reader.numbers(size, (2 * self.levels).bit_length())
        reader.end()
        if numbers.max() > 2 * self.levels:
            raise BadUpdate("its encoding has a level that does not exist")
        blocks = _in_blocks((numbers - np.uint8(self.levels)).view(np.int8), self.block)
        blocks *= (lengths / self.levels)[:, None]
        return blocks.ravel()[:size]


@CODECS.register("sign")
@dataclass(kw_only=True)
class Sign(Codec):
    """One bit for each entry, both ways, and by default a majority vote (Bernstein et al. 2019).
    For sites with like data."""

    feedback: bool = False
    both: bool = True

    def encode(self, values: Values, random: Random) -> Bytes:
        """A zero gets a coin's sign. Any fixed one would make the weights that nothing trains drift."""
        zeros = np.packbits(values == 0)
        moving = len(values) - int(np.bitwise_count(zeros).sum())
        scale = np.float32(np.abs(values).sum(dtype=np.float64) / max(1, moving))
        return joined(
            scale, np.packbits(values > 0) | zeros & random.integers(256, size=len(zeros), dtype="B")
        )

    def decode(self, reader: Reader, size: int) -> Values:
        (scale,) = reader.take(np.float32, 1)
        bits = np.unpackbits(reader.last(np.uint8, math.ceil(size / 8)), count=size).view(np.int8)
        values: Values = (bits + bits - 1) * scale
        return values


def _in_blocks(values: Values, block: int) -> Values:
    """A copy, padded with zeros."""
    blocks = np.empty((math.ceil(len(values) / block), block), np.float32)
    blocks.ravel()[: len(values)], blocks.ravel()[len(values) :] = values, 0
    return blocks
