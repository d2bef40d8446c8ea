"""AFSGD-VP and VFB2: a holder gets the sum of the others' partial products, and each updates its block."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedcore.training.objectives import RowByRow
from fedcore.vertical.learner import BACKWARD, Learner, as_bytes, as_tensor, finite
from fedcore.vertical.post import Letter
from fedcore.vertical.schedule import SCORE, SNAPSHOT

UNIT = 2.0**32  # masks cancel exactly only in whole numbers
LARGEST = 2.0**24


class LinearLearner(Learner):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._products: dict[int, Tensor] = {}
        # For SVRG and SAGA: each row's slope as of the snapshot or of its last step, and their gradient.
        self._slopes = torch.zeros(len(self.inputs), self.part.width)
        self._total = torch.zeros(self.part.width, self.inputs.shape[1] + 1, dtype=torch.float64)

    def state(self) -> dict[str, Any]:
        return super().state() | {"slopes": self._slopes, "total": self._total}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._slopes, self._total = state["slopes"], state["total"]

    def embed(self, stream: int, step: int) -> None:
        products = finite(self.own(self.schedule.rows(stream, step))).clamp(-LARGEST, LARGEST)
        whole = (products.double() * UNIT).round().long().flatten().numpy().view(np.uint64)
        # On the test rows they come apart, to show what each party contributes.
        masked = whole if step == SCORE else whole + self.post.mask(stream, len(whole))
        self.post.send(stream, "products", masked.tobytes(), stream, step)

    def receive(self, sender: int, letter: Letter) -> None:
        rows = self.schedule.rows(letter.stream, letter.step)
        if letter.topic == "products":
            self._products[sender] = as_tensor(letter.data, (len(rows), self.part.width), np.int64)
        else:
            self._update(rows, as_tensor(letter.data, (len(rows), self.part.width)), letter.step)

    def embeddings(self, step: int) -> list[Tensor]:
        theirs = [self._products.pop(party) for party in self.others]
        if step != SCORE and theirs:
            theirs = [torch.from_numpy(np.sum([own.numpy() for own in theirs], axis=0))]  # it wraps round
        found = [(own.double() / UNIT).float() for own in theirs]
        found.insert(self.me, self.own(self.schedule.rows(self.me, step)))
        return found

    def learn(self, stream: int, step: int) -> float:
        assert isinstance(self.objective, RowByRow)
        rows = self.schedule.rows(stream, step)
        losses, slopes = self.objective.losses_and_slopes(self.outputs(step), self.labels[rows])
        for party in self.others if self.method.takes_holders != "all" else ():
            self.post.send(party, "slopes", as_bytes(slopes), stream, step)
        self._update(rows, finite(slopes), step)
        return float(losses.mean())

    def _update(self, rows: Tensor, slopes: Tensor, step: int) -> None:
        """Under plain SGD the remembered slopes stay zero."""
        self.work += BACKWARD * len(rows)
        news = slopes - self._slopes[rows]
        change = torch.cat([news.T @ self.inputs[rows], news.sum(dim=0)[:, None]], dim=1)
        if step != SNAPSHOT:
            gradient = change / len(rows) + (self._total / len(self.schedule.train)).float()
            weight, *bias = (parameter.detach() for parameter in self.part.bottom.parameters())
            weight.mul_(1 - self.lr * self.weight_decay).sub_(gradient[:, :-1], alpha=self.lr)
            for own in bias:
                own.sub_(gradient[:, -1], alpha=self.lr)
        if step == SNAPSHOT or self.method.estimator == "saga":
            self._slopes[rows] = slopes
            self._total += change
