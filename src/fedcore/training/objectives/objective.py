from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import Tensor

from fedcore.layout import Tensors
from fedcore.messages import Validation
from fedcore.preparation import Target
from fedcore.wire.frames import Specs

SCORES = ("accuracy", "precision", "recall", "f1", "auc", "r2", "rmse", "c_index")

Scores = dict[str, float | None]


class Objective(ABC):
    """Sites turn rows into sums, which add up. The server turns sums into scores."""

    score: ClassVar[str]  # the one that is followed during training

    def __init__(self, target: Target) -> None:
        self.target = target

    @abstractmethod
    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor: ...

    @abstractmethod
    def validation(self, outputs: Tensor, labels: Tensor) -> Validation: ...

    @abstractmethod
    def sums(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]: ...

    @property
    @abstractmethod
    def specs(self) -> Specs:
        """Those of the sums."""

    @abstractmethod
    def rows_in(self, sums: Tensors) -> float | None:
        """How many rows went into the sums, or None if no rows could give them."""

    @abstractmethod
    def scores(self, sums: Tensors) -> Scores:
        """For sums of at least one row."""

    def details(self, sums: Tensors) -> dict[str, Any]:
        """What else the summary says of the pooled sums."""
        return {}

    @abstractmethod
    def predictions(self, outputs: Tensor) -> Tensor:
        """For each row: a class's number, or a quantity."""

    def probabilities(self, outputs: Tensor) -> Tensor:
        """A column for each class."""
        return outputs[:, :0]
