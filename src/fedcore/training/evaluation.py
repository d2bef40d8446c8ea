"""A site's half of evaluation: from its rows to sums. Nothing about a single row leaves here."""

import torch
from torch import Tensor, nn

from fedcore.data import Rows
from fedcore.messages import Validation
from fedcore.training.scores import BINS

BATCH = 256
LOG_ODDS_RANGE = 12.5


def _log_probabilities(model: nn.Module, rows: Rows) -> Tensor:
    model.eval()
    with torch.no_grad():
        return torch.cat([model(batch).float().log_softmax(dim=1) for batch in rows.inputs.split(BATCH)])


def validation_sums(model: nn.Module, rows: Rows) -> Validation | None:
    if not len(rows):
        return None
    return Validation(len(rows), int((_log_probabilities(model, rows).argmax(dim=1) == rows.labels).sum()))


def final_sums(model: nn.Module, rows: Rows, classes: int) -> dict[str, Tensor]:
    """The confusion matrix, and for each class a histogram of its log-odds on other rows and on its own."""
    labels = rows.labels.cpu()
    scores = _log_probabilities(model, rows).cpu().double() if len(rows) else torch.empty(0, classes)
    confusion = torch.bincount(labels * classes + scores.argmax(dim=1), minlength=classes**2)
    # Bins of equal width in log-odds keep confident predictions apart; bins of probability would not.
    position = (scores.exp().logit().nan_to_num() / LOG_ODDS_RANGE + 1) / 2
    bins = (position * BINS).clamp(0, BINS - 1).long()
    histogram = torch.arange(classes) * 2 + nn.functional.one_hot(labels, classes)
    ranks = torch.bincount((histogram * BINS + bins).flatten(), minlength=classes * 2 * BINS)
    return {"confusion": confusion.view(classes, classes), "ranks": ranks.view(classes, 2, BINS)}
