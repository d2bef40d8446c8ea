"""FetchSGD: sites send count sketches, and the server keeps its momentum and its error as sketches too."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Annotated

import numpy as np
import torch
from pydantic import Field

from fedcore.aggregation import Aggregate, Aggregator, Update, Wrapping, median
from fedcore.compression.bits import Array, Bytes, Reader, joined
from fedcore.compression.codec import CODECS, Codec, Random, Values
from fedcore.compression.sparse import Kept, Thinned, largest
from fedcore.errors import Refused
from fedcore.pieces import Decay

SIGNS_APART = 4099  # each row reads one run of random signs from another start


class Hashes:
    """A vector is cut into runs as wide as the table, and each row turns each run by its own random amount.

    Two entries of different runs then meet as often as a count sketch needs, and all work is on slices.
    """

    def __init__(self, size: int, rows: int, columns: int) -> None:
        self.size, self.shape = size, (rows, columns)
        bits = np.random.PCG64(size)  # unlike a Generator's, its raw numbers are the same in every NumPy
        self._turns = (bits.random_raw((rows, math.ceil(size / columns))) % columns).astype(np.int64)
        coins = np.unpackbits(bits.random_raw((size + rows * SIGNS_APART) // 64 + 1).view(np.uint8))
        self._signs = coins.view(np.int8) * 2 - 1

    def _runs(self) -> Iterator[tuple[slice, list[tuple[int, Array]]]]:
        """Each run of entries, with its turn and its signs in each row."""
        for run, start in enumerate(range(0, self.size, self.shape[1])):
            entries = slice(start, min(start + self.shape[1], self.size))
            turns = enumerate(self._turns[:, run].tolist())
            yield entries, [(turn, self._signs[row * SIGNS_APART :][entries]) for row, turn in turns]

    def sketch(self, values: Values) -> Values:
        rows, columns = self.shape
        twice = np.zeros((rows, 2 * columns), np.float32)  # so that no run has to wrap round
        for entries, hashes in self._runs():
            for row, (turn, signs) in zip(twice, hashes, strict=True):
                row[turn : turn + len(signs)] += values[entries] * signs
        return twice[:, :columns] + twice[:, columns:]

    def estimate(self, table: Values) -> Values:
        twice, guesses = np.tile(table, 2), np.empty((len(table), self.size), np.float32)
        for entries, hashes in self._runs():
            for row, own, (turn, signs) in zip(twice, guesses, hashes, strict=True):
                np.multiply(row[turn : turn + len(signs)], signs, out=own[entries])
        return median(torch.from_numpy(guesses)).numpy()

    def cells(self, places: Array) -> Array:
        """For each row, the columns of these entries."""
        cells: Array = (places + self._turns[:, places // self.shape[1]]) % self.shape[1]
        return cells


hashes_of = lru_cache(maxsize=1)(Hashes)


@CODECS.register("sketch")
@dataclass(kw_only=True)
class Sketch(Codec):
    """A count sketch, as in FetchSGD (Rothchild et al. 2020). For sites that take part only once."""

    both = True
    is_summed = True

    size: Annotated[float, Field(ge=0.001, le=0.9)] = 0.25  # of the table, as a share of the model
    rows: Annotated[int, Field(ge=1, le=15)] = 5
    share: Kept = 0.01  # of the weights that move in each step
    momentum: Decay = 0.9

    def hashes(self, size: int) -> Hashes:
        if (columns := int(self.size * size / self.rows)) < 2:
            raise Refused(f"A model of {size} weights is too small to sketch. Leave out --codec.")
        return hashes_of(size, self.rows, columns)

    def decoded_size(self, size: int) -> int:
        return math.prod(self.hashes(size).shape)

    def encode(self, values: Values, random: Random) -> Bytes:
        return joined(self.hashes(len(values)).sketch(values))

    def decode(self, reader: Reader, size: int) -> Values:
        """The table. Only the sum of all is ever turned back into weights."""
        return reader.last(np.float32, self.decoded_size(size))

    def downwards(self) -> Thinned:
        return Thinned(share=self.share)

    def around(self, rule: Aggregator) -> Aggregator:
        if not rule.is_linear:
            raise Refused(
                "--codec sketch gives the server only a sum of updates, and this job needs single ones.",
                {"codec": "top-k"},
            )
        return Unsketching(rule, self)


class Unsketching(Wrapping):
    def __init__(self, rule: Aggregator, codec: Sketch) -> None:
        super().__init__(rule)
        self._codec = codec

    def add(self, update: Update) -> None:
        if len(update.delta) == (size := len(self.overview.weights)):  # the server's own, or a stand-in
            table = self._codec.hashes(size).sketch(update.delta.float().numpy())
            update = replace(update, delta=torch.from_numpy(table).flatten().to(update.delta.dtype))
        super().add(update)

    def result(self) -> Aggregate:
        mean, codec, size = super().result(), self._codec, len(self.overview.weights)
        hashes = codec.hashes(size)
        momentum = mean.delta.float().view(hashes.shape) + codec.momentum * self.state.get("momentum", 0)
        error = momentum + self.state.get("error", 0)
        estimate, delta = hashes.estimate(error.numpy()), np.zeros(size, np.float32)
        places = largest(estimate, codec.downwards().count(size))
        delta[places], cells = estimate[places], torch.from_numpy(hashes.cells(places))
        self.state |= {"momentum": momentum.scatter_(1, cells, 0), "error": error.scatter_(1, cells, 0)}
        return replace(mean, delta=torch.from_numpy(delta).to(mean.delta.dtype))
