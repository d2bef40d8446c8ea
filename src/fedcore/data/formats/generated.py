"""Sets that need no file."""

import math
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcore.data.dataset import DATASETS, LABEL, Dataset, Parts, numbered_classes
from fedcore.data.inputs import Vectors
from fedcore.data.samples import Roles, Samples
from fedcore.errors import BadData
from fedcore.job import Job
from fedcore.pieces import NonNegative
from fedcore.preparation import InputSpec
from fedcore.randomness import derive_seed, generator
from fedcore.tables import Column, Reading, Table

DEVIATIONS = np.arange(1, 61, dtype=np.float32) ** -0.6
MOST_ROWS = 50_000  # one synthetic client in 3,000 is cut to this; among 100,000, some would have a million


def _samples(inputs: NDArray[Any], labels: NDArray[Any], source: str) -> Samples:
    table = Table([Column(LABEL, "number", labels.astype(np.float32))], len(labels), source)
    return Samples(table, Vectors(np.asarray(inputs, np.float32)), Roles(LABEL))


class _OfVectors(Dataset):
    def scaled(self, values: NDArray[Any]) -> NDArray[Any]:
        return values

    def from_table(self, table: Table) -> Samples:
        """The columns, in order, are the vector."""
        values = np.column_stack([column.numbers() for column in table.without(LABEL, "target")])
        if np.isnan(values).any():
            raise BadData(f"{table.source} has gaps, and this model needs every value.")
        return Samples(table, Vectors(self.scaled(values).astype(np.float32)))


@DATASETS.register("digits")
class Digits(_OfVectors):
    """1,797 handwritten digits of 8x8 pixels (Alpaydin and Kaynak, UCI), as shipped with scikit-learn."""

    preparation = numbered_classes("digits", InputSpec(kind="vectors", shape=(64,)), 10)

    def scaled(self, values: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(values / 8 - 1)

    def read(self, path: Path, reading: Reading, job: Job) -> Parts:
        from sklearn.datasets import load_digits

        pixels, labels = load_digits(return_X_y=True)
        return {"": _samples(self.scaled(pixels), labels, "digits")}


@DATASETS.register("synthetic")
@dataclass(kw_only=True)
class Synthetic(_OfVectors):
    """Synthetic(alpha, beta) of Li et al. 2020: each client has its own inputs and its own labelling."""

    alpha: NonNegative = 1.0
    beta: NonNegative = 1.0
    iid: bool = False

    preparation = numbered_classes("synthetic", InputSpec(kind="vectors", shape=(60,)), 10)

    def read(self, path: Path, reading: Reading, job: Job) -> Parts:
        return {str(share + 1): self.site(job.seed, share) for share in range(job.clients)}

    def size(self, seed: int, share: int) -> int:
        normal = NormalDist(4, 2).inv_cdf((derive_seed(seed, "size", share) % 2**52 + 0.5) / 2**52)
        return min(int(math.exp(normal)) + 50, MOST_ROWS)

    def site(self, seed: int, share: int) -> Samples:
        random = generator(seed, "synthetic", share)
        size = self.size(seed, share)
        if self.iid:
            weights, center = generator(seed, "synthetic").normal(size=(61, 10)), np.zeros(60)
        else:
            weights = random.normal(random.normal(0, self.alpha), size=(61, 10))
            center = random.normal(random.normal(0, self.beta), size=60)
        inputs, weights = random.standard_normal((size, 60), np.float32), weights.astype(np.float32)
        inputs *= DEVIATIONS
        inputs += center.astype(np.float32)
        return _samples(inputs, (inputs @ weights[:60] + weights[60]).argmax(axis=1), "synthetic")
