"""The built-in client: a function from (task, state) to (reply, new state), the same under every port."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fedcore.client.orders import Member, Order, Outcome
from fedcore.client.trainer import Trainer
from fedcore.errors import FedcoreError
from fedcore.explain.sums import explanation_sums
from fedcore.layout import allocate_all
from fedcore.messages import Reply, Task
from fedcore.preparing.moments import FEWEST_VALUES
from fedcore.privacy.tally import Tally
from fedcore.randomness import TORCH_GENERATOR, derive_seed
from fedcore.training.evaluation import outputs_for
from fedcore.training.loop import shuffles

FEWEST_TURNS_ALONE = 20


class Worker(Trainer):
    """It answers every kind of task."""

    def answer(self, orders: Sequence[Order], stop: Callable[[], bool] = lambda: False) -> list[Outcome]:
        """To stack, the orders must have one recipe, and come largest first."""
        if self._layers and orders[0].task.kind == "train":
            return self._train_together(self._layers, orders, stop)
        with TORCH_GENERATOR:
            work: dict[str, Callable[[Order], Outcome]] = {
                "train": partial(self._train, stop=stop),
                "evaluate": self._evaluate,
                "global": self._score_global,
                "alone": partial(self._score_alone, stop=stop),
                "explain": self._explain,
                "probe": self._probe,
                "validate": self._score,
                "labels": self._count_labels,
                "rows": self._share_rows,
            }
            return [work[order.task.kind](order) for order in orders]

    def _probe(self, order: Order) -> Outcome:
        self.load(order.weights, order.state)
        rows = order.member.train
        (batch,) = shuffles(len(rows), 1, self._seed(order) ^ order.task.round)
        batch = batch[: order.task.rows and max(order.task.rows, FEWEST_VALUES)]
        outputs = outputs_for(self.model, rows, self.preparation.outputs, batch)
        loss = float(self._objective.loss(outputs, rows.labels.cpu()[batch]))
        return Outcome(Reply(task=order.task.id, metrics={"loss": loss}), {}, order.state)

    def _score(self, order: Order) -> Outcome:
        self.load(order.weights, order.state)
        return Outcome(
            Reply(task=order.task.id, validation=self._validate(order.member.validation)), {}, order.state
        )

    def class_counts(self, member: Member) -> Tensor:
        labels = member.train.labels.cpu()
        return labels[: None if len(labels) >= FEWEST_VALUES else 0].bincount(
            minlength=self.preparation.outputs
        )

    def _count_labels(self, order: Order) -> Outcome:
        return Outcome(Reply(task=order.task.id), {"counts": self.class_counts(order.member)}, order.state)

    def _share_rows(self, order: Order) -> Outcome:
        if not order.member.shares_rows:
            raise FedcoreError(
                "the server asked for raw rows, and this site has not joined with --share-rows"
            )
        rows = order.member.train
        chosen = [
            (rows.labels == label).nonzero()[:count, 0] for label, count in enumerate(order.task.wanted)
        ]
        return Outcome(
            Reply(task=order.task.id), {"inputs": rows.features(torch.cat(chosen)).float().cpu()}, order.state
        )

    def _explain(self, order: Order) -> Outcome:
        self.personalise(order)
        seed = derive_seed(self.job.seed, "explain", order.member.name)
        sums = explanation_sums(self.model, order.member.train, self.preparation, self.job.clients, seed)
        return Outcome(Reply(task=order.task.id), sums, order.state)

    def _evaluate(self, order: Order) -> Outcome:
        self.personalise(order)
        test, discretion = order.member.test, order.member.discretion
        scoring = Tally(self._objective) if discretion and not discretion.measured else self._objective
        sums = scoring.sums(outputs_for(self.model, test, self.preparation.outputs), test.labels.cpu())
        sums |= self._attack.measure(self.model, test, self.preparation)
        own = self.state_dict() if self._rule.is_personal or order.task.model else None
        return Outcome(Reply(task=order.task.id), sums, order.state, own)

    def _score_global(self, order: Order) -> Outcome:
        self.load(order.weights, {})
        _, score = self.own_score(order.member)
        return Outcome(
            Reply(task=order.task.id, metrics={} if score is None else {"score": score}), {}, order.state
        )

    def _score_alone(self, order: Order, stop: Callable[[], bool]) -> Outcome:
        """Plain training from the initial weights, for as many turns as a site gets, or enough to learn."""
        job, member = self.job, order.member._replace(attacks=False)
        turns = min(job.rounds, max(FEWEST_TURNS_ALONE, math.ceil(job.rounds * job.per_round / job.clients)))
        plain = job.model_copy(update={"local": "plain", "model": self.spec, "rounds": turns})
        alone = Worker(plain, self.preparation.model_copy(update={"rows": len(member.train)}))
        self.load(order.weights, {})
        alone.model.load_state_dict(self.model.state_dict())
        weights = alone.binding.dump(allocate_all(alone.binding.layout.moving))
        member = member._replace(
            validation=replace(
                member.validation, labels=member.validation.labels[:0], inputs=member.validation.inputs[:0]
            )
        )
        for turn in range(turns):
            task = Task(id=order.task.id, kind="train", round=turn + 1, turn=turn)
            weights = weights if stop() else alone.answer([Order(member, task, weights, {})], stop)[0].tensors
        return alone._score_global(order._replace(weights=weights))

    def own_score(self, member: Member) -> tuple[str, float | None]:
        """Of the model as it is, on the site's test rows."""
        objective, test = self._objective, member.test
        sums = objective.sums(outputs_for(self.model, test, self.preparation.outputs), test.labels.cpu())
        return objective.score, objective.scores(sums)[objective.score] if objective.rows_in(sums) else None
