"""Codecs that send only the largest entries."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, Field

from fedcore.aggregation.blocks import BLOCK
from fedcore.compression.bits import Array, Bytes, Reader, joined, packed, packed_places
from fedcore.compression.codec import CODECS, Codec, Random, Values
from fedcore.errors import BadUpdate

EXACT = 32
USUAL_SHARE = 0.075
MESSAGE_ENTRIES = 240  # that take as many bytes as the message around them
FEWEST_KEPT = 64
SMALLEST = float(np.finfo(np.float32).smallest_subnormal)
SAMPLE, ITERATIONS = 2**14, 3

Kept = Annotated[float, Field(gt=0, le=1)]


def _is_a_width(bits: int) -> int:
    if bits not in (*range(1, 9), EXACT):
        raise ValueError("it must be from 1 to 8, or 32 for exact values")
    return bits


def largest(values: Values, count: int) -> Array:
    """The places of that many largest magnitudes, in order, without zeros. Of equals, the first."""
    sample = np.sort(np.abs(values[:: len(values) // SAMPLE | 1]))
    # A sample tells what the last one will at least be, so that only a few more than needed are ranked.
    expected = count * len(sample) / len(values)
    floor = sample[-min(len(sample), int(expected + 4 * math.sqrt(expected)) + 4)]
    if len(places := _at_least(values, floor)) < count and floor:
        places = _at_least(values, 0)
    if (surplus := len(places) - count) <= 0:
        return places
    magnitudes = np.abs(values[places])
    is_kept = magnitudes > (least := np.sort(magnitudes)[surplus])  # partition is slow where many are equal
    is_kept[np.flatnonzero(magnitudes == least)[: count - np.count_nonzero(is_kept)]] = True
    return places.compress(is_kept)


def _at_least(values: Values, least: float) -> Array:
    least = max(least, SMALLEST)
    starts = range(0, len(values), BLOCK)
    return np.concatenate([np.flatnonzero(np.abs(values[s : s + BLOCK]) >= least) + s for s in starts])


@CODECS.register("top-k")
@dataclass(kw_only=True)
class TopK(Codec):
    """The largest entries, with error feedback (Stich et al. 2018). For thin uplinks.

    With `bits` under 32, each has a sign and one of a few magnitudes: the means of those they stand for.
    """

    is_sparse = True

    share: Kept | None = None  # by default as much as leaves an upload a fiftieth of its size
    bits: Annotated[int, AfterValidator(_is_a_width)] = 2
    feedback: bool = True

    def count(self, size: int) -> int:
        wanted = self.share * size if self.share else USUAL_SHARE * size - MESSAGE_ENTRIES
        return min(size, max(FEWEST_KEPT, math.ceil(wanted)))

    def most_bytes(self, size: int) -> int:
        return 9 * self.count(size) + 1024

    def encode(self, values: Values, random: Random) -> Bytes:
        places = largest(values, self.count(len(values)))
        kept = values[places] if self.bits == EXACT else self._rounded(values[places])
        return joined(np.uint32(len(places)), kept, packed_places(places, len(values)))

    def _rounded(self, kept: Values) -> Bytes:
        """Lloyd's algorithm finds the magnitudes. Coarser ones for the few huge entries cost accuracy."""
        magnitudes, count = np.abs(kept), 1 << self.bits - 1
        means = np.zeros(count)
        if len(kept):
            low, high = float(magnitudes.min()), float(magnitudes.max())
            means = low * (high / low) ** np.linspace(0, 1, count)
        for sample in [*[magnitudes[:: len(kept) // SAMPLE + 1]] * ITERATIONS, magnitudes]:
            levels = np.searchsorted((means[1:] + means[:-1]) / 2, sample)
            sizes = np.bincount(levels, minlength=count)
            np.divide(np.bincount(levels, sample, count), sizes, out=means, where=sizes > 0)
        return joined(
            means.astype(np.float32), packed((levels + (kept < 0) * count).astype(np.uint8), self.bits)
        )

    def decode(self, reader: Reader, size: int) -> Values:
        if (count := int(reader.take(np.uint32, 1)[0])) > self.count(size):
            raise BadUpdate("its encoding has more entries than the codec keeps")
        if self.bits == EXACT:
            kept = reader.take(np.float32, count)
        else:
            means = reader.take(np.float32, 1 << self.bits - 1)
            kept = np.concatenate([means, -means])[reader.numbers(count, self.bits)]
        values = np.zeros(size, np.float32)
        values[reader.places(count, size)] = kept
        return values


@CODECS.register("double-ended")
@dataclass(kw_only=True)
class DoubleEnded(TopK):
    """top-k for the server's steps too, with feedback at both ends (Tang et al. 2019).
    For thin links, where sites take part in most rounds."""

    both = True

    down: Kept = 0.1

    def downwards(self) -> Codec:
        return TopK(share=self.down, bits=self.bits)


@dataclass(kw_only=True)
class Thinned(TopK):
    """Exactly this share, with nothing carried over: a task's `kept`, or a step that is sparse already."""

    share: float
    bits: int = EXACT
    feedback: bool = False

    def count(self, size: int) -> int:
        return math.ceil(self.share * size)
