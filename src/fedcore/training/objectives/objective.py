from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import Tensor

from fedcore.layout import Tensors
from fedcore.messages import Validation
from fedcore.preparation import Target
from fedcore.wire.frames import Specs

SCORES = ("accuracy", "precision", "recall", "f1", "auc", "r2", "rmse", "c_index")
FEWEST_ROWS = 5  # the sums of fewer quantities or times would give them away

Scores = dict[str, float | None]


class Objective(ABC):
    """Sites turn rows into sums, which add up. The server turns sums into scores."""

    score: ClassVar[str]  # the one that is followed during training

    def __init__(self, target: Target) -> None:
        self.target = target

    @abstractmethod
    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor: ...

    def squared_losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Their sum over the rows. Where a row has no loss of its own, it counts with its batch's."""
        return self.loss(outputs, labels).square() * len(labels)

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

    def explained(self, outputs: Tensor) -> Tensor:
        """What attributions add up to. Rows may lie along two axes."""
        return outputs

    def probabilities(self, outputs: Tensor) -> Tensor:
        """A column for each class."""
        return outputs[:, :0]


class RowByRow(Objective):
    """An objective whose loss and score are means over rows. Many sites can then be trained in one stack."""

    @abstractmethod
    def losses_and_slopes(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's loss, and its gradient by the outputs. Rows may lie along two axes."""

    @abstractmethod
    def credit(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Each row's score, as float64."""

    def squared_losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self.losses_and_slopes(outputs, labels)[0].square().sum()

    def validation(self, outputs: Tensor, labels: Tensor) -> Validation:
        return Validation(len(labels), float(self.credit(outputs, labels).sum()))
