"""FedProto: sites share the mean embedding of each class, and no weights."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from fedcore.defaults import KNOWLEDGE_ONLY
from fedcore.models.head import head_of, require_body, showing_embeddings
from fedcore.pieces import NonNegative
from fedcore.preparing.moments import FEWEST_VALUES
from fedcore.training.evaluation import outputs_for
from fedcore.training.lesson import Lesson
from fedcore.training.local import LOCAL_RULES, Exchange
from fedcore.training.loop import Minibatches
from fedcore.training.recipe import Effort
from fedcore.training.rules.private import Private

NOBODY = 1e-5  # a share of holders that is only what rounding has left


@LOCAL_RULES.register("fedproto")
class FedProto(Private):
    """FedProto: embeddings are pulled by mu towards their class's mean over all sites (Tan et al. 2022)."""

    mixes_models, needs = True, KNOWLEDGE_ONLY

    def __init__(self, *, mu: NonNegative = 1.0, width: Annotated[int, Field(ge=1, le=65_536)] = 128) -> None:
        self._mu, self._width = mu, width

    def exchange(self, model: nn.Module, place: int) -> Exchange:
        """A row for each class ends in 1, or is all 0. So the sites' plain mean gives that of the holders."""
        self.require_classes()
        _, self._head = head_of(model, self.preparation)
        require_body(model, self._head, "so --local fedproto would send means of raw rows")
        self._table = nn.Parameter(torch.zeros(self.preparation.outputs, self._width + 1))
        return Exchange(nn.Module(), beside={"prototypes": self._table})

    def train(self, lesson: Lesson) -> Effort:
        table, classes, labels = self._table.detach(), len(self._table), lesson.rows.labels.cpu()
        with showing_embeddings(self._head):
            effort = lesson.run(
                descent=_NearPrototypes(lesson, table.to(lesson.rows.labels.device), self._mu)
            )
            both = outputs_for(lesson.model, lesson.rows, classes + self._head.in_features)
        counts = labels.bincount(minlength=classes)[:, None]
        sums = torch.zeros(classes, self._width).index_add_(
            0, labels, _fitted(both[:, classes:], self._width)
        )
        # The mean of a few rows would be close to each of them.
        table.copy_(torch.cat([sums, counts], dim=1) / counts.clamp(min=1) * (counts >= FEWEST_VALUES))
        return effort


def _fitted(embeddings: Tensor, width: int) -> Tensor:
    return (
        functional.adaptive_avg_pool1d(embeddings, width)
        if len(embeddings)
        else embeddings.new_empty(0, width)
    )


class _NearPrototypes(Minibatches):
    def __init__(self, lesson: Lesson, table: Tensor, mu: float) -> None:
        super().__init__(lesson.model, lesson.rows, lesson.objective, lesson.recipe, lesson.seed)
        self._weights = mu * (table[:, -1:] > NOBODY)
        self._prototypes = table[:, :-1] / table[:, -1:].clamp(min=NOBODY)

    def forward(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        both, labels = self.rows.outputs(self.model, batch).float(), self.rows.labels[batch]
        classes, width = self._prototypes.shape
        distances = (_fitted(both[:, classes:], width) - self._prototypes[labels]).square()
        outputs = both[:, :classes]
        return outputs, self.objective.loss(outputs, labels) + (self._weights[labels] * distances).mean()
