from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedcore.layout import Tensors
from fedcore.preparation import Target
from fedcore.training.objectives.objective import RowByRow, Scores
from fedcore.wire.frames import Specs, TensorSpec

BINS = 200
LOG_ODDS_RANGE = 12.5


class Classification(RowByRow):
    """Rare classes are favoured when a class is chosen, not in the loss, so probabilities stay true."""

    score = "accuracy"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._classes = len(target.classes)
        self._favour = torch.tensor(target.weights or [1.0]).log()
        self._unsampled = torch.zeros(self._classes)  # undoes the thinning of benign rows
        if target.benign is not None:
            self._unsampled[target.benign] = -torch.tensor(target.benign_kept).log()

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(outputs, labels)

    def predictions(self, outputs: Tensor) -> Tensor:
        return (outputs + self._unsampled + self._favour).argmax(dim=1)

    def probabilities(self, outputs: Tensor) -> Tensor:
        return (outputs.double() + self._unsampled).softmax(dim=1)

    def explained(self, outputs: Tensor) -> Tensor:
        """Each class's lead over the mean of the others, since a shift of all changes no probability."""
        logits = outputs + self._unsampled.to(outputs.device)
        return (logits - logits.mean(dim=-1, keepdim=True)) * (self._classes / max(1, self._classes - 1))

    def losses_and_slopes(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logs, places = outputs.log_softmax(dim=-1), labels[..., None]
        return logs.gather(-1, places)[..., 0].neg_(), logs.exp_().scatter_add_(
            -1, places, outputs.new_full(places.shape, -1)
        )

    def credit(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (self.predictions(outputs) == labels).double()

    def sums(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """The confusion matrix, and for each class a histogram of its log-odds on other rows and its own."""
        classes = self._classes
        confusion = torch.bincount(labels * classes + self.predictions(outputs), minlength=classes**2)
        # Bins of equal width in log-odds keep confident predictions apart; bins of probability would not.
        position = (self.probabilities(outputs).logit().nan_to_num() / LOG_ODDS_RANGE + 1) / 2
        bins = (position * BINS).clamp(0, BINS - 1).long()
        histogram = torch.arange(classes) * 2 + nn.functional.one_hot(labels, classes)
        ranks = torch.bincount((histogram * BINS + bins).flatten(), minlength=classes * 2 * BINS)
        return {"confusion": confusion.view(classes, classes), "ranks": ranks.view(classes, 2, BINS)}

    @property
    def specs(self) -> Specs:
        return {
            "confusion": TensorSpec("int64", (self._classes, self._classes)),
            "ranks": TensorSpec("int64", (self._classes, 2, BINS)),
        }

    def rows_in(self, sums: Tensors) -> float | None:
        confusion, ranks = _counts(sums["confusion"]), _counts(sums["ranks"])
        consistent = (
            confusion.min() >= 0
            and ranks.min() >= 0
            and (ranks.sum(axis=(1, 2)) == confusion.sum()).all()
            and (ranks[:, 1].sum(axis=1) == confusion.sum(axis=1)).all()
        )
        return float(confusion.sum()) if consistent else None

    def scores(self, sums: Tensors) -> Scores:
        """Accuracy, and macro averages over the classes that occur as a label or as a prediction."""
        confusion = _counts(sums["confusion"])
        hits, actual, predicted = confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)
        occurring = actual + predicted > 0
        scores: Scores = {
            "accuracy": float(hits.sum() / actual.sum()),
            "precision": float((hits / predicted.clip(min=1))[occurring].mean()),
            "recall": float((hits / actual.clip(min=1))[occurring].mean()),
            "f1": float((2 * hits / (actual + predicted).clip(min=1))[occurring].mean()),
            "auc": _auc(_counts(sums["ranks"])),
        }
        if self.target.benign is not None:
            attack = np.arange(self._classes) != self.target.benign
            named = float(actual[attack].sum() + predicted[attack].sum())
            scores["attack_f1"] = 2 * float(confusion[attack][:, attack].sum()) / named if named else None
        return scores

    def details(self, sums: Tensors) -> dict[str, Any]:
        return {"confusion": sums["confusion"].tolist()}


def _counts(sums: Tensor) -> NDArray[np.float64]:
    """On arrays this small NumPy is several times faster, which shows with 100,000 sites."""
    return sums.numpy().astype(np.float64)


def _auc(ranks: NDArray[np.float64]) -> float | None:
    """One class against the rest, averaged. A pair within one bin counts as a tie."""
    negatives, positives = ranks[:, 0], ranks[:, 1]
    wins = (positives * (negatives.cumsum(axis=1) - negatives / 2)).sum(axis=1)
    pairs = positives.sum(axis=1) * negatives.sum(axis=1)
    return float((wins[pairs > 0] / pairs[pairs > 0]).mean()) if pairs.any() else None
