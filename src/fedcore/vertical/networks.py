"""Split training, VAFL and cascade training: embeddings go to a holder, and their gradients come back."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from fedcore.aggregation import STALENESS
from fedcore.compression.codec import decoded
from fedcore.data.splits import TRAIN
from fedcore.keystream import Keystream
from fedcore.randomness import generator
from fedcore.training.loop import trainable
from fedcore.training.optimizers import OPTIMIZERS, Sgd
from fedcore.vertical.learner import BACKWARD, FORWARD, Learner, as_bytes, as_tensor, finite
from fedcore.vertical.post import Letter
from fedcore.vertical.schedule import VALIDATE


class Pending(NamedTuple):
    """An embedding whose gradient has not come yet."""

    rows: Tensor
    embedding: Tensor
    version: int


class NetworkLearner(Learner):
    noise_seed: int | None = None  # only a simulation has one

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._bottom, self._head = trainable(self.part.bottom), trainable(self.part.head)
        self._steps = [
            OPTIMIZERS[self.job.optimizer]([p.detach() for p in own], self.job.lr)
            for own in (self._bottom, self._head)
        ]
        self._version, self._steps_in_a_round = 0, self.schedule.steps(self.me)
        self._pending: dict[int, Pending] = {}
        self._discount = STALENESS.build(self.job.staleness)
        self._random = generator(self.job.seed, "encode", self.me)
        self._heads: dict[int, Tensor] = {}
        self._caches: dict[int, Tensor] = {}
        self._drifts: dict[int, tuple[Tensor, Tensor]] = {}

    def state(self) -> dict[str, Any]:
        return super().state() | {"steps": [step.state for step in self._steps]}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        for step, saved in zip(self._steps, state["steps"], strict=True):
            step.state = saved

    @cached_property
    def _noise(self) -> Keystream:
        return Keystream.of(self.noise_seed, "embeddings", self.me)

    def _cache(self, party: int) -> Tensor:
        """Its latest embedding of each row, as the holder has it."""
        if party not in self._caches:
            self._caches[party] = torch.zeros(len(self.inputs), self.part.width)
        return self._caches[party]

    def _forward(self, rows: Tensor) -> Tensor:
        self.work += FORWARD * len(rows)
        if not self.part.training:
            self.part.train()
        embedding: Tensor = self.part.bottom(self.inputs[rows])
        return embedding

    def embed(self, stream: int, step: int) -> None:
        rows = self.schedule.rows(stream, step)
        if step >= 0:
            self._pending[stream] = Pending(rows, self._forward(rows), self._version)
        values = self._pending[stream].embedding.detach() if step >= 0 else self.own(rows)
        if self.method.noise:
            values = (
                values + self.method.noise * self._noise.normal(values.numel()).view(values.shape).float()
            )
        if self._is_encoded(step, rows):
            # Only the change travels, so what one encoding loses, the next of these rows makes up for.
            sent = self._decode(
                data := self._encode(change := values - self._cache(self.me)[rows]), len(rows)
            )
            # With the best scale, even a noisy encoding leaves less than there was.
            scale = (change * sent).sum() / sent.square().sum().clamp(min=1e-30)
            self._cache(self.me).index_add_(0, rows, scale * sent)
            data = as_bytes(scale) + data
        else:
            data = as_bytes(values)
            if self.codec:
                self._cache(self.me)[rows] = values
        self.post.send(self.schedule.holder_of(stream), "embedding", data, stream, step)

    def _is_encoded(self, step: int, rows: Tensor) -> bool:
        return bool(self.codec and len(rows) and (step >= 0 or step == VALIDATE))

    def _encode(self, values: Tensor) -> bytes:
        if not self.codec:
            return as_bytes(values)
        return self.codec.encode(finite(values).flatten().numpy(), self._random).tobytes()

    def _decode(self, data: bytes, rows: int) -> Tensor:
        if not self.codec:
            return as_tensor(data, (rows, self.part.width))
        values = decoded(self.codec, np.frombuffer(data, np.uint8), rows * self.part.width, torch.float32)
        return finite(values).view(rows, -1)

    def receive(self, sender: int, letter: Letter) -> None:
        if letter.topic == "head":
            self._heads[sender] = as_tensor(letter.data, (sum(p.numel() for p in self._head),))
        elif letter.topic == "gradient":
            pending = self._pending.pop(letter.stream)
            behind = (self.round - 1) * self._steps_in_a_round / (letter.step + 1)
            factor = min(max(1, behind), self.method.catch_up)
            self._backward(pending, self._decode(letter.data, len(pending.rows)), factor)
        else:
            rows, cache = self.schedule.rows(letter.stream, letter.step), self._cache(sender)
            if self._is_encoded(letter.step, rows):
                fresh = cache[rows] + as_tensor(letter.data[:4], ()) * self._decode(
                    letter.data[4:], len(rows)
                )
            else:
                fresh = as_tensor(letter.data, (len(rows), self.part.width))
            if self.method.is_cached and self.method.compensation:
                self._follow_drift(sender, rows, fresh, is_batch=letter.step >= 0)
            cache[rows] = fresh

    def _follow_drift(self, sender: int, rows: Tensor, fresh: Tensor, *, is_batch: bool) -> None:
        """A party's stale embeddings are taken to have moved as its fresh ones have, on average."""
        if sender not in self._drifts:
            self._drifts[sender] = torch.zeros(self.part.width), torch.zeros_like(self._cache(sender))
        now, then = self._drifts[sender]
        if is_batch:
            now += self.method.compensation * (fresh - self._cached(sender, rows)).mean(dim=0)
        then[rows] = now

    def _cached(self, party: int, rows: Tensor) -> Tensor:
        if party not in self._drifts:
            return self._cache(party)[rows]
        now, then = self._drifts[party]
        return self._cache(party)[rows] + (now - then[rows])

    def _backward(self, pending: Pending, gradient: Tensor, factor: float) -> None:
        rows, embedding, version = pending
        if staleness := self._version - version:  # another holder's step has come in between
            then, embedding = embedding.detach(), self._forward(rows)
            curvature = len(rows) * gradient.square()  # each row's squared gradient stands for its Hessian
            gradient = gradient + self.method.compensation * curvature * (embedding.detach() - then)
        self.work += BACKWARD * len(rows)
        found = torch.autograd.grad(embedding, self._bottom, gradient, materialize_grads=True)
        self._step(self._steps[0], found, factor * self._discount(staleness))

    def _step(self, step: Sgd, gradients: Sequence[Tensor], factor: float = 1) -> None:
        self._version += step is self._steps[0]
        step.lr = self.lr * factor
        pairs = zip(gradients, step.weights, strict=True)
        step([g.add(w, alpha=self.weight_decay) if w.ndim > 1 else g for g, w in pairs])

    def learn(self, stream: int, step: int) -> float:
        rows = self.schedule.rows(stream, step)
        embeddings = [self._cached(party, rows) for party in self.others]
        embeddings.insert(self.me, self._forward(rows))
        told = [party for party in self.others if party == stream or not self.method.is_cached]
        loss = self.objective.loss(
            self.part.combine([e.requires_grad_() for e in embeddings]), self.labels[rows]
        )
        wanted = [*(embeddings[party] for party in told), *self._bottom, *self._head]
        found = iter(torch.autograd.grad(finite(loss), wanted, materialize_grads=True))
        for party in told:
            self.post.send(party, "gradient", self._encode(next(found)), stream, step)
        for own in self._steps:
            self._step(own, [next(found) for _ in own.weights])
        self.work += BACKWARD * len(rows)
        return loss.item()

    def embeddings(self, step: int) -> list[Tensor]:
        rows = self.schedule.rows(self.me, step)
        return [self.own(rows) if p == self.me else self._cache(p)[rows] for p in range(len(self.others) + 1)]

    def share_head(self) -> None:
        self._heads[self.me] = parameters_to_vector(self._head).detach()
        for holder in set(self.schedule.holders) - {self.me}:
            self.post.send(holder, "head", as_bytes(self._heads[self.me]))

    def merge_heads(self) -> None:
        """By each holder's labelled rows."""
        holders = self.schedule.holders
        rows = torch.tensor([len(self.schedule.owned(holder, TRAIN)) for holder in holders])
        mean = (rows / rows.sum()) @ torch.stack([self._heads.pop(holder) for holder in holders])
        for parameter, own in zip(self._head, mean.split([p.numel() for p in self._head]), strict=True):
            parameter.detach().copy_(own.view_as(parameter))
