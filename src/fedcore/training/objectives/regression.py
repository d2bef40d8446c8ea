import math

import torch
from torch import Tensor, nn

from fedcore.layout import Tensors
from fedcore.training.objectives.objective import FEWEST_ROWS, RowByRow, Scores
from fedcore.wire.frames import Specs, TensorSpec

LINEAR_BEYOND = 3.0  # standard deviations of the target; a bounded gradient cannot blow up


class Regression(RowByRow):
    """The model works on the standardised target."""

    score = "r2"

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.huber_loss(outputs[:, 0], labels, delta=LINEAR_BEYOND)

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs[:, 0].double() * self.target.scale + self.target.center

    def explained(self, outputs: Tensor) -> Tensor:
        return outputs * self.target.scale + self.target.center

    def losses_and_slopes(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        losses = nn.functional.huber_loss(outputs[..., 0], labels, reduction="none", delta=LINEAR_BEYOND)
        return losses, (outputs - labels[..., None]).clamp_(-LINEAR_BEYOND, LINEAR_BEYOND)

    def credit(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Against the variance of the training rows, which is 1."""
        return 1 - (outputs[:, 0] - labels).double().square()

    def sums(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        told = labels.double()[: None if len(labels) >= FEWEST_ROWS else 0]
        errors = float((outputs[:, 0].double() - labels).square().sum())
        sums = [len(labels), errors, len(told), float(told.sum()), float(told.square().sum())]
        return {"errors": torch.tensor(sums, dtype=torch.float64)}

    @property
    def specs(self) -> Specs:
        return {"errors": TensorSpec("float64", (5,))}

    def rows_in(self, sums: Tensors) -> float | None:
        rows, errors, told, _, squares = sums["errors"].tolist()
        sound = sums["errors"].abs().max() < 1e100 and 0 <= told <= rows and min(errors, squares) >= 0
        return float(rows) if sound else None

    def scores(self, sums: Tensors) -> Scores:
        rows, errors, told, total, squares = sums["errors"].tolist()
        # Rows that were not told of are taken to vary as the training rows do.
        variance = (squares + rows - told) / rows - (total / rows) ** 2
        return {
            "r2": 1 - errors / rows / variance if variance > 1e-12 else None,
            "rmse": math.sqrt(errors / rows) * self.target.scale,
        }
