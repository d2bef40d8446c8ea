"""The server's half of evaluation: from sums to scores."""

from torch import Tensor

from fedcore.layout import Tensors
from fedcore.wire.frames import Specs, TensorSpec

BINS = 200
SCORES = ("accuracy", "precision", "recall", "f1", "auc")

Scores = dict[str, float | None]


def sum_specs(classes: int) -> Specs:
    return {
        "confusion": TensorSpec("int64", (classes, classes)),
        "ranks": TensorSpec("int64", (classes, 2, BINS)),
    }


def consistent(sums: Tensors, most_rows: int) -> bool:
    """Whether these could be the sums of at most `most_rows` real rows."""
    confusion, ranks = sums["confusion"].double(), sums["ranks"].double()
    return bool(
        confusion.min() >= 0
        and ranks.min() >= 0
        and confusion.sum() <= most_rows
        and (ranks.sum(dim=(1, 2)) == confusion.sum()).all()
        and (ranks[:, 1].sum(dim=1) == confusion.sum(dim=1)).all()
    )


def classification_scores(sums: Tensors) -> Scores:
    """Accuracy, and macro averages over the classes that occur as a label or as a prediction."""
    if not sums or not sums["confusion"].any():
        return dict.fromkeys(SCORES)
    confusion = sums["confusion"].double()
    hits, actual, predicted = confusion.diagonal(), confusion.sum(dim=1), confusion.sum(dim=0)
    occurring = actual + predicted > 0
    return {
        "accuracy": float(hits.sum() / actual.sum()),
        "precision": float((hits / predicted.clamp(min=1))[occurring].mean()),
        "recall": float((hits / actual.clamp(min=1))[occurring].mean()),
        "f1": float((2 * hits / (actual + predicted))[occurring].mean()),
        "auc": _auc(sums["ranks"].double()),
    }


def _auc(ranks: Tensor) -> float | None:
    """One class against the rest, averaged. A pair within one bin counts as a tie."""
    negatives, positives = ranks.unbind(dim=1)
    wins = (positives * (negatives.cumsum(dim=1) - negatives / 2)).sum(dim=1)
    pairs = positives.sum(dim=1) * negatives.sum(dim=1)
    return float((wins / pairs)[pairs > 0].mean()) if pairs.any() else None
