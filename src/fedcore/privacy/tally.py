"""A test score in two sums, to which one row adds at most 1 in all."""

from typing import Any

import torch
from torch import Tensor

from fedcore.layout import Tensors
from fedcore.training.objectives import Objective, RowByRow, Scores
from fedcore.wire.frames import Specs, TensorSpec

WORST_R2 = -3.0  # of one row: an error of two standard deviations


class Tally:
    """Stands in for an objective's own sums, whose many cells would each need noise."""

    def __init__(self, objective: Objective) -> None:
        assert isinstance(objective, RowByRow)
        self.specs: Specs = {"tally": TensorSpec("float64", (2,))}
        self._objective, self.score = objective, objective.score
        self._worst = WORST_R2 if objective.score == "r2" else 0.0

    def sums(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        credit = self._objective.credit(outputs, labels).nan_to_num(self._worst).clamp(self._worst, 1)
        right = ((credit - self._worst) / (1 - self._worst)).sum()
        return {"tally": torch.stack([right, len(labels) - right])}

    def rows_in(self, sums: Tensors) -> float | None:
        """Noise can make any count possible, so this only says whether there is a score."""
        return float(sums["tally"].sum() > 0) if sums["tally"].abs().max() < 1e12 else None

    def scores(self, sums: Tensors) -> Scores:
        share = float((sums["tally"][0] / sums["tally"].sum()).clamp(0, 1))
        return {self.score: self._worst + (1 - self._worst) * share}

    def details(self, sums: Tensors) -> dict[str, Any]:
        return {}
