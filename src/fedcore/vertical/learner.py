"""A party's arithmetic, as far as the methods share it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedcore.errors import BadUpdate, Diverged
from fedcore.layout import bytes_of, is_finite
from fedcore.training.objectives import objective_for
from fedcore.training.recipe import learning_rate
from fedcore.vertical.part import Part
from fedcore.vertical.plan import VerticalPlan
from fedcore.vertical.post import Letter, Post
from fedcore.vertical.schedule import Schedule

FORWARD, BACKWARD = 1 / 3, 2 / 3  # of the time that a row takes to train on
ROWS_AT_ONCE = 8192


class Learner(ABC):
    def __init__(
        self,
        plan: VerticalPlan,
        part: Part,
        schedule: Schedule,
        post: Post | None,
        inputs: Tensor,
        labels: Tensor,
    ) -> None:
        """Without a post, the party is alone."""
        self.job, self.method, self.codec = plan.job, plan.method, plan.codec
        self.part, self.schedule, self.inputs, self.labels = part, schedule, inputs, labels
        self.me = part.about.place or 0
        self.others = [place for place in range(len(part.about.parties)) if place != self.me]
        if post:
            self.post = post
        if part.about.target:
            self.objective = objective_for(part.about.target)
        self.weight_decay = self.job.penalty / max(1, len(schedule.train))
        self.round = 1
        self.work = 0.0  # in rows trained on; a simulation's clock goes by it

    @property
    def lr(self) -> float:
        return learning_rate(self.job, self.round, 1)

    @abstractmethod
    def embed(self, stream: int, step: int) -> None:
        """Send the stream's holder this party's share of a step."""

    @abstractmethod
    def receive(self, sender: int, letter: Letter) -> None: ...

    @abstractmethod
    def learn(self, stream: int, step: int) -> float:
        """At a holder, once the step's letters are in. Returns the loss."""

    @abstractmethod
    def embeddings(self, step: int) -> list[Tensor]:
        """At a holder, for a whole set of its rows: every party's, as far as they can be told apart."""

    def state(self) -> dict[str, Any]:
        return {"part": dict(self.part.state_dict())}

    def restore(self, state: dict[str, Any]) -> None:
        self.part.load_state_dict(state["part"])

    @torch.no_grad()
    def own(self, rows: Tensor) -> Tensor:
        """This party's embedding, with no gradient."""
        self.work += FORWARD * len(rows)
        self.part.eval()
        return torch.cat([self.part.bottom(self.inputs[some]) for some in rows.split(ROWS_AT_ONCE)])

    @torch.no_grad()
    def outputs(self, step: int) -> Tensor:
        return self.part.combine(self.embeddings(step))


def finite(values: Tensor) -> Tensor:
    if not is_finite(values):
        raise Diverged("Training has diverged. Start again with a lower --lr.")
    return values


def as_bytes(values: Tensor) -> bytes:
    return bytes(bytes_of(finite(values)))


def as_tensor(data: bytes, shape: Sequence[int], dtype: type[np.generic] = np.float32) -> Tensor:
    try:
        return finite(torch.from_numpy(np.frombuffer(data, dtype).reshape(shape).copy()))
    except ValueError:
        raise BadUpdate("Another party's letter has the wrong size.") from None
