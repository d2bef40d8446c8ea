"""Which rows a step is about. Every party works that out from the seed, so no row is ever named."""

import math
from collections.abc import Mapping
from copy import copy

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedcore.data.splits import TEST, TRAIN, VALIDATION, deal
from fedcore.job import Job
from fedcore.randomness import generator
from fedcore.vertical.methods import Method

# Steps that are about a whole set of a holder's rows.
FILL, SNAPSHOT, VALIDATE, SCORE, PREDICT = range(-1, -6, -1)
FOLDS = {FILL: (TRAIN, VALIDATION), VALIDATE: (VALIDATION,), SCORE: (TEST,)}
STEPS_IN_A_ROUND = 48  # at most, if the job sets no batch size and that stays within these:
SMALLEST_BATCH, LARGEST_BATCH = 32, 4096
NOBODY = -1


def batch_for(job: Job, rows: int) -> int:
    return job.batch_size or min(
        LARGEST_BATCH, max(SMALLEST_BATCH, 1 << (rows // STEPS_IN_A_ROUND).bit_length())
    )


class Schedule:
    """A stream is the batches of one party. Each labelled row is one holder's to learn from and to score."""

    def __init__(self, job: Job, method: Method, labelled: Mapping[int, NDArray[np.bool_]]) -> None:
        self._job, self._method, self.holders = job, method, sorted(labelled)
        flags = np.stack([labelled[holder] for holder in self.holders])
        flags &= flags.all(axis=0) | (method.takes_holders != "all")
        counts = flags.sum(axis=0)
        turn = np.arange(len(counts)) % counts.clip(min=1)  # among those that have its label
        self.owners = np.where(
            counts, np.array(self.holders)[(flags.cumsum(axis=0) > turn).argmax(axis=0)], NOBODY
        )
        self.folds = np.full(len(counts), NOBODY)
        if known := int(np.count_nonzero(counts)):
            self.folds[counts > 0] = deal(np.zeros(known, np.int64), None, generator(job.seed, "split"))
        self.train = np.flatnonzero(self.folds == TRAIN)
        self.batch = batch_for(job, len(self.train))
        self._orders: dict[int, tuple[int, tuple[Tensor, ...]]] = {}

    def of_only(self, holder: int) -> "Schedule":
        """For that holder by itself, in the first place."""
        alone = copy(self)
        alone.holders, alone.owners, alone._orders = [0], np.where(self.owners == holder, 0, NOBODY), {}
        alone.train = self.pool(holder)
        return alone

    def holder_of(self, stream: int) -> int:
        return stream if stream in self.holders else self.holders[0]

    def owned(self, holder: int, *folds: int) -> NDArray[np.int64]:
        return np.flatnonzero((self.owners == holder) & np.isin(self.folds, folds))

    def pool(self, stream: int) -> NDArray[np.int64]:
        return (
            self.train if self._method.takes_holders == "all" else self.owned(self.holder_of(stream), TRAIN)
        )

    def steps(self, stream: int) -> int:
        return math.ceil(len(self.pool(stream)) / self.batch)

    def rows(self, stream: int, step: int) -> Tensor:
        if step == PREDICT:
            return torch.arange(len(self.owners))
        if step < 0:
            return torch.from_numpy(
                self.pool(stream) if step == SNAPSHOT else self.owned(stream, *FOLDS[step])
            )
        first, batches = self._orders.get(stream, (0, ()))
        if not first <= step < first + len(batches):
            epoch = step // (steps := self.steps(stream))
            order = generator(self._job.seed, "batches", stream, epoch).permutation(self.pool(stream))
            first, batches = self._orders[stream] = epoch * steps, torch.from_numpy(order).tensor_split(steps)
        return batches[step - first]
