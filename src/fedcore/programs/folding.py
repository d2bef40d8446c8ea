"""From a reply to an update, and from the aggregator's result to the next model. It is all arithmetic."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fedcore.aggregation import Aggregate, Update
from fedcore.aggregation.sums import length
from fedcore.compression.transfer import Sent, Transfer
from fedcore.errors import BadUpdate
from fedcore.layout import PACKED, Tensors
from fedcore.messages import Reply, Task
from fedcore.programs.global_model import GlobalModel
from fedcore.programs.plan import Plan
from fedcore.training.recipe import batch_size, decay_between, learning_rate


class Contribution(NamedTuple):
    site: str
    task: Task
    reply: Reply
    tensors: Tensors  # which may be overwritten
    start: Tensors  # the task's weights
    weight: int  # the rows that it counts for
    rate: float  # the modulation's


class Folding:
    def __init__(self, plan: Plan, transfer: Transfer) -> None:
        self._plan, self._transfer = plan, transfer

    def update(self, model: GlobalModel, rounds: int, given: Contribution) -> Update:
        """Raises BadUpdate."""
        plan, job, task, reply = self._plan, self._plan.job, given.task, given.reply
        discount = plan.discount(model.version - task.version)
        start, sent, buffers = self._received(model, given)
        delta, statistics, counters = model.checked(sent.delta, buffers)
        metrics = reply.finite_metrics()
        if plan.selector.reads_lengths and not reply.withheld:
            metrics["length"] = length(delta)
        return Update(
            site=given.site,
            delta=delta,
            statistics=statistics,
            counters=counters,
            examples=given.weight,
            discount=discount,
            rate=given.rate,
            start=start,
            lr=learning_rate(job, task.round, task.rate) * (reply.work or 1),
            metrics=metrics,
            staleness=model.version - task.version,
            decay=decay_between(job, task.round, rounds + 1),
            steps=job.epochs * math.ceil(reply.examples / batch_size(job, reply.examples)),
            entries=sent.entries,
            counts=sent.counts,
        )

    def _received(self, model: GlobalModel, given: Contribution) -> tuple[Tensor, Sent, Tensors]:
        """The weights that its change is measured from, that change, and its buffers."""
        plan, layout, present = self._plan, model.layout, model.weights.trainable
        if given.reply.withheld:
            # With feedback the site will send it later, so an estimate would count twice.
            delta = torch.zeros_like(present) if plan.codec.feedback else plan.selector.stand_in(present)
            return present, Sent(delta), model.segments
        own_start = layout.widen_role(given.start, "trainable")
        start = present if plan.server_step.from_present else own_start
        if not self._transfer.packs(given.task):
            return start, Sent(layout.widen_role(given.tensors, "trainable").sub_(start)), given.tensors
        sent = self._transfer.unpack(given.task, given.tensors[PACKED])
        if sent.counts is not None and sent.counts.sum() > given.reply.examples:
            raise BadUpdate("its class counts are impossible")
        if start is not own_start:
            sent.delta.add_((own_start - start) * (1 if sent.entries is None else sent.entries))
        return start, sent, given.tensors

    def step(self, model: GlobalModel, discount: float) -> tuple[GlobalModel, Aggregate]:
        """`discount` is the mean of the updates'. Raises BadUpdate."""
        plan = self._plan
        with plan.blame("aggregator"):
            aggregate = plan.aggregator.result()
            plan.aggregator.reset()
        with plan.blame("selector"):
            plan.selector.aggregated(model.weights.trainable, aggregate.delta)
        with plan.blame("server_step"):
            return model.stepped(aggregate, plan.server_step, discount, self._transfer), aggregate
