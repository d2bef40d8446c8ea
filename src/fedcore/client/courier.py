"""Between a site's training and the wire: what a download stands for, and what is sent of an update."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fedcore.aggregation.sums import length
from fedcore.client.guard import Guard, Response
from fedcore.client.memory import Memory
from fedcore.compression import Reader
from fedcore.compression.broadcast import Replay
from fedcore.compression.codec import Exact
from fedcore.compression.transfer import Transfer
from fedcore.errors import BadUpdate
from fedcore.layout import PACKED, Tensors
from fedcore.messages import MAX_METRICS, WITH_THE_MODEL, Failure, Reply, Task, Turn
from fedcore.randomness import generator
from fedcore.training.recipe import decay_between

# What was not sent goes stale: it shrinks with the learning rate, and by this for each round sat out.
FADING = 0.95


class Courier:
    def __init__(
        self,
        site: str,
        transfer: Transfer,
        memory: Memory,
        counts: Callable[[], Tensor] | None = None,
        replay: Replay | None = None,
        guard: Guard | None = None,
    ) -> None:
        """`memory` is for what has not been sent yet, and `counts` gives the site's rows of each class."""
        self._site, self._transfer, self._memory, self._layout = site, transfer, memory, transfer.layout
        self._guard, self.is_private = guard, bool(guard and guard.is_private)
        self._counts = counts if transfer.split.by_class and not self.is_private else None
        self._replay = replay or Replay(transfer)
        self._model: tuple[int, Tensors] | None = None  # to which a packed download is added; its version
        self._withheld: tuple[Reply, Tensors] | None = None

    def unpack(self, task: Task, tensors: Tensors) -> Tensors:
        """The task's weights, which are only to be read if `needs_start`. Raises BadUpdate."""
        if PACKED in tensors:
            tensors = self._layout.with_buffers(self._filled_in(task, tensors[PACKED]), tensors)
        if task.kind in WITH_THE_MODEL and self._transfer.shortens_downloads:
            self._model = task.version, tensors
        return tensors

    def _filled_in(self, task: Task, packed: Tensor) -> Tensors:
        if self._model is None:
            raise BadUpdate("it builds on a model that this site does not have")
        version, held = self._model
        if self._transfer.codec.both:
            return self._replay.caught_up(held, task.version - version, packed)
        if (entries := self._transfer.split.entries(task.round, None)) is None:
            raise BadUpdate("it is a part of the model, in a round for the whole")
        own = self._layout.widen_role(held, "trainable")
        values = torch.from_numpy(Reader(packed.numpy()).last(own.numpy().dtype, int(entries.sum())))
        return self._layout.narrow_role(own.masked_scatter(entries, values), "trainable")

    def needs_start(self, task: Task) -> bool:
        return self.is_private or task.threshold is not None or self._transfer.packs(task)

    def intercepted(self, task: Task, weights: Tensors) -> Response | None:
        """The answer to an unpacked task that needs no work, or will get none."""
        if self._guard and (response := self._guard.intercepted(task, weights)):
            return response
        return self._signed(*self._fetch(task)) if task.kind == "fetch" else None

    def pack(self, task: Task, reply: Reply, tensors: Tensors, start: Tensors) -> Response:
        guard, layout = self._guard, self._layout
        if task.kind == "evaluate":
            if isinstance(sums := guard.sums(tensors) if guard else tensors, Turn):
                return reply.model_copy(update={"turn": sums}), {}
            return reply, self._transfer.pack_sums(sums)
        if task.kind != "train":
            return reply, tensors
        if not self.needs_start(task):
            return self._signed(reply, tensors)
        if guard and guard.discretion:
            reply = guard.discretion.reply(task, reply)
            delta = guard.discretion.update(task, layout, tensors, start)
            tensors = layout.changed_by(delta, start, start)
        else:
            delta = layout.change(tensors, start)
        if guard and guard.masks:
            return guard.offer(reply, layout, self._transfer.summable(delta), tensors)
        return self._signed(*self._sent(task, reply, delta, tensors))

    def _signed(self, reply: Reply | Failure, tensors: Tensors) -> Response:
        return self._guard.signed(reply, tensors) if self._guard else (reply, tensors)

    def _sent(self, task: Task, reply: Reply, delta: Tensor, tensors: Tensors) -> tuple[Reply, Tensors]:
        codec = self._transfer.codec
        if self._model and not codec.both:  # the layers that do not travel go on from here
            self._model = task.version, tensors
        unsent, self._withheld = self._memory.recall(task), None
        if "delta" in unsent:
            worth = decay_between(self._transfer.job, unsent["round"], task.round)
            delta.add_(unsent["delta"], alpha=worth * FADING ** max(0, task.round - unsent["round"] - 1))
        if task.threshold is None or not (own := length(delta)) <= task.threshold:
            return reply, self._encoded(task, delta, tensors)
        if task.threshold == math.inf:
            self._withheld = reply, self._encoded(task, delta, tensors)
        elif (skips := unsent.get("skips", 0)) >= codec.most_skips:
            return reply, self._encoded(task, delta, tensors)
        elif codec.feedback:
            self._memory.file(task, {"delta": delta, "round": task.round, "skips": skips + 1})
        metrics = dict([*reply.metrics.items()][: MAX_METRICS - 1]) | {"length": own}
        return reply.model_copy(update={"withheld": True, "metrics": metrics}), {}

    def _encoded(self, task: Task, delta: Tensor, trained: Tensors) -> Tensors:
        transfer = self._transfer
        if not transfer.packs(task):
            return trained
        counts = self._counts() if self._counts else None
        packed = transfer.pack(
            task, delta, counts, generator(transfer.job.seed, "encode", self._site, task.turn)
        )
        if transfer.codec.feedback and len(packed) and not isinstance(transfer.codec, Exact):
            sent = transfer.unpack(task, packed)
            delta -= sent.delta
            if sent.entries is not None:  # what a split leaves out was never meant to travel
                delta *= sent.entries
            self._memory.file(task, {"delta": delta, "round": task.round})
        return self._layout.with_buffers({PACKED: packed}, trained)

    def _fetch(self, task: Task) -> Response:
        if self._withheld is None:
            return Failure(task=task.id, reason="a restart, which lost the update"), {}
        (reply, tensors), self._withheld = self._withheld, None
        return reply.model_copy(update={"task": task.id}), tensors
