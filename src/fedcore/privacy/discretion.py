"""A site's half of a promise. Whatever it tells of its data under --dp passes through here."""

import logging
import secrets
from functools import cache

import numpy as np
import torch
from torch import Tensor

from fedcore.data import Holding
from fedcore.data.dataset import dataset_of
from fedcore.errors import Refused
from fedcore.job import Job
from fedcore.keystream import Keystream
from fedcore.layout import Layout, Tensors, is_finite
from fedcore.messages import Reply, Task
from fedcore.preparation import Levels, Outline, Preparation, Question, Sums
from fedcore.privacy.budget import Budget
from fedcore.privacy.promises import Promise, Record
from fedcore.privacy.survey import PrivateInspector
from fedcore.text import listing

logger = logging.getLogger(__name__)

TEST_SHARE = 0.1
FEWEST_CLAIMED = 10
RUNNING_STATISTICS = (
    "This model keeps running statistics of its inputs, which --dp does not let leave a site, so it would "
    "not work without them. Use GroupNorm or LayerNorm in place of BatchNorm."
)


class Discretion:
    def __init__(
        self, promise: Promise, job: Job, site: str, budget: Budget, *, seed: int | None, measured: bool
    ) -> None:
        """`measured` is for an experiment, which has all the data anyway, and wants exact test scores."""
        promise.check(job)
        self.promise, self.measured, self._job, self._site = promise, measured, job, site
        self._budget, self._seed = budget, seed
        self.claimed_rows = 1  # where whole sites are protected, all count alike

    def noise(self, *purpose: str | int) -> Keystream:
        return Keystream.of(self._seed, self._site, *purpose)

    def divided(self, holding: Holding) -> Holding:
        """Nothing may be told of validation rows, so they train too. Call this first."""
        samples, train, validation, test = holding
        train = np.union1d(train, validation)
        if isinstance(promise := self.promise, Record):
            is_given = samples.roles.fold and not dataset_of(self._job.data).deals_its_fold
            if not (self.measured or is_given):  # in the usual split, one row moves the others
                secret = self._budget.once("split", lambda: secrets.randbits(128))
                is_test = Keystream.of(secret).uniform(len(samples)).numpy() < TEST_SHARE
                train, test = np.flatnonzero(~is_test), np.flatnonzero(is_test)
            blur = promise.side_multiplier("rows") * float(self.noise("count").normal(1))
            self.claimed_rows = self._budget.once(
                "rows", lambda: max(FEWEST_CLAIMED, round(len(train) + blur))
            )
        return Holding(samples, train, validation[:0], test)

    def findings(
        self, holding: Holding, question: Question, draft: Preparation | None
    ) -> Outline | Levels | Sums:
        if not isinstance(self.promise, Record) or self._job.has_public_encoding:
            raise Refused(
                f"The server asked about this site's data, which --dp {self._job.dp} does not cover."
            )
        inspector = PrivateInspector(
            holding, self._job, self.promise, self.claimed_rows, self.noise(question)
        )
        if question == "outline" or draft is None:
            return inspector.answer(question, draft)
        asked = draft.model_dump_json(include={"features", "target"})
        before, told = self._budget.once(
            question, lambda: (asked, inspector.answer(question, draft).model_dump())
        )
        if before != asked:
            self._budget.close()
            raise Refused(
                "The sites have changed during the private survey, and this site's budget covers only one. "
                "Start the server anew, which costs another."
            )
        return Levels(**told) if question == "levels" else Sums(**told)

    @property
    def is_spent(self) -> bool:
        turns: int = self._budget.account["turns"]
        return self.promise.is_kept_by_sites and turns >= self.promise.turns_in(self._job)

    def objection(self, task: Task) -> str | None:
        """Why the task will not be done. If it will, it has now been paid for."""
        if task.kind == "train" and self.promise.is_kept_by_sites:
            is_paid = self._budget.spend_turn(self.promise.turns_in(self._job))
            return None if is_paid else "its privacy budget is used up"
        if task.kind == "evaluate" and not (self.measured or isinstance(self.promise, Record)):
            return "its scores are private"
        return None

    def reply(self, task: Task, reply: Reply) -> Reply:
        work = min(1, task.work) if isinstance(self.promise, Record) else task.work
        return Reply(
            task=task.id, examples=self.claimed_rows, work=work, seconds=reply.seconds, spent=self.is_spent
        )

    def update(self, task: Task, layout: Layout, trained: Tensors, start: Tensors) -> Tensor:
        """The change of the trainable weights. Buffers are withheld."""
        if any(not layout.view(trained, name).equal(layout.view(start, name)) for name in layout.variances):
            raise Refused(RUNNING_STATISTICS)
        if not is_finite(delta := layout.change(trained, start)):  # a rejection would tell on the data
            delta.zero_()
        return self.promise.released(self._job, delta, self.noise("update", task.turn))

    def scores(self, sums: Tensors) -> Tensors:
        if self.measured:
            return sums
        assert isinstance(self.promise, Record)
        deviation = self.promise.side_multiplier("scores")
        noisy = sums["tally"] + deviation * self.noise("scores").normal(2)
        return {"tally": torch.tensor(self._budget.once("scores", noisy.tolist), dtype=torch.float64)}


def of_known_classes(holding: Holding, preparation: Preparation) -> Holding:
    """To refuse a row of another class would tell the server that there is one."""
    samples, *folds = holding
    if preparation.target.task != "classification":
        return holding
    column = samples.table[samples.roles.target]
    if (is_known := column.codes_in(preparation.target.classes) >= 0).all():
        return holding
    for name in column.take(np.flatnonzero(~is_known)).levels().spellings[:10]:
        _warn_of(name, preparation.target.classes)
    places = np.cumsum(is_known) - 1
    return Holding(samples.take(np.flatnonzero(is_known)), *(places[rows[is_known[rows]]] for rows in folds))


@cache
def _warn_of(name: str, classes: tuple[str, ...]) -> None:
    logger.warning(
        "Rows of the class '%s' are left out of training and scores: the run knows only %s. "
        "The server's --public FILE can name more.",
        name,
        listing(classes),
    )
