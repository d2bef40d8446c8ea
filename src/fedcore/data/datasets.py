from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedcore.pieces import Slot

Indices = NDArray[np.int64]


class Schema(NamedTuple):
    """All that the server knows of the data: enough to build the model."""

    features: int
    classes: int


@dataclass(frozen=True)
class Rows:
    inputs: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: Indices) -> "Rows":
        chosen = torch.from_numpy(indices)
        return Rows(self.inputs[chosen], self.labels[chosen])


class Dataset(ABC):
    """A set that every site can load, and of which each takes its share."""

    schema: Schema
    size: int

    @abstractmethod
    def load(self) -> Rows: ...


DATASETS: Slot[Dataset] = Slot("data", base=Dataset)


@DATASETS.register("digits")
class Digits(Dataset):
    """1,797 handwritten digits of 8x8 pixels (Alpaydin and Kaynak, UCI), as shipped with scikit-learn."""

    schema = Schema(features=64, classes=10)
    size = 1797

    def load(self) -> Rows:
        from sklearn.datasets import load_digits  # takes a second, and the server never needs it

        pixels, labels = load_digits(return_X_y=True)
        return Rows(torch.from_numpy(pixels).float() / 8 - 1, torch.from_numpy(labels).long())
