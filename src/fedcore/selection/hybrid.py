"""Hybrid-FL. It is the only code that asks for raw rows, and a site sends them only under its own flag."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from pydantic import PositiveInt

from fedcore.aggregation import Update
from fedcore.data import Rows
from fedcore.errors import BadUpdate, Refused
from fedcore.layout import Tensors, allocate_all, is_finite
from fedcore.messages import Reply, Task
from fedcore.models import Binding, build_model
from fedcore.preparation import Preparation
from fedcore.randomness import TORCH_GENERATOR, derive_seed
from fedcore.selection.by_labels import KnowsLabels
from fedcore.selection.by_speed import WithinDeadline
from fedcore.selection.candidates import Candidates, Floats, Places
from fedcore.selection.draws import Random
from fedcore.selection.selector import SELECTORS, Question
from fedcore.selection.site import Site
from fedcore.training import LocalRule
from fedcore.training.loop import Minibatches, train
from fedcore.training.objectives import objective_for
from fedcore.training.recipe import Recipe
from fedcore.wire.frames import TensorSpec

SERVER = "(server)"  # no site can have this id


@SELECTORS.register("hybrid")
@dataclass(kw_only=True)
class Hybrid(KnowsLabels, WithinDeadline):
    """Hybrid-FL: the server also trains, on volunteered rows (Yoshida et al. 2020). For heavy skew."""

    per_class: PositiveInt = 100  # rows that the server gathers

    def prepare(self, preparation: Preparation) -> None:
        super().prepare(preparation)
        if preparation.inputs.kind in ("nodes", "graphs"):
            raise Refused("--selector hybrid pools tables or images, not graphs. Choose another.")
        self._model = build_model(self.job.model, preparation, self.job.seed)
        self._binding = Binding(self._model)
        self._gathered: dict[
            str, Rows
        ] = {}  # never written to disk: after a restart, they are asked for again

    def questions(self, candidates: Candidates, count: int, random: Random) -> Iterator[Sequence[Question]]:
        yield from super().questions(candidates, count, random)
        lacking = np.full(self.preparation.outputs, self.per_class)
        for rows in self._gathered.values():
            lacking -= np.bincount(rows.labels, minlength=len(lacking))
        offers = candidates.at(np.flatnonzero(candidates.column("shares_rows")))
        asked = []
        for site in (site for site in offers if site.id not in self._gathered):
            wanted = np.minimum(lacking, self.histograms(np.array([site.number]))[site.number]).astype(int)
            if wanted.any():
                expect = {"inputs": TensorSpec("float32", (int(wanted.sum()), *self.preparation.shape))}
                asked.append(Question(site, "rows", {"wanted": tuple(wanted.tolist())}, expect))
                lacking -= wanted
                self._gathered[site.id] = Rows(torch.empty(0, *self.preparation.shape), torch.empty(0).long())
        yield asked

    def heard(self, question: Question, reply: Reply, tensors: Tensors) -> None:
        if question.kind == "labels":
            return super().heard(question, reply, tensors)
        if not is_finite(tensors["inputs"]):
            raise BadUpdate("its rows hold NaN or infinity")
        labels = torch.repeat_interleave(torch.tensor(question.terms["wanted"]))
        self._gathered[question.site.id] = Rows(tensors["inputs"].clone(), labels)

    def choose(self, candidates: Candidates, count: int, random: Random) -> Sequence[Site]:
        (pool, deadline), seconds, numbers = (
            self.pool(candidates, count, random),
            candidates.seconds(),
            candidates.numbers,
        )
        seen = self.by_site("classes_seen", 0, np.array([self.preparation.outputs - 1]))
        return candidates.at(
            pool[
                self.balancing(seconds[pool], self.histograms(numbers)[numbers[pool]], seen, deadline, count)
            ]
        )

    @staticmethod
    def balancing(seconds: Floats, counts: Floats, seen: Floats, deadline: float, most: int) -> Places:
        """Greedily, by time times how uneven the classes trained on so far would be. It adds to `seen`."""
        left = np.flatnonzero((seconds < deadline) | (seconds == seconds.min()))
        chosen: list[int] = []
        while len(left) and len(chosen) < most:
            totals = seen + counts[left]
            best = (seconds[left] * totals.std(axis=1) / totals.mean(axis=1).clip(min=1e-9)).argmin()
            seen += counts[left[best]]
            chosen.append(left[best])
            left = np.delete(left, best)
        return np.array(chosen)

    def own_update(self, weights: Tensors, task: Task) -> Update | None:
        if not self.details()["rows_gathered"]:
            return None
        parts, layout = [self._gathered[site] for site in sorted(self._gathered)], self._binding.layout
        rows = Rows(torch.cat([part.inputs for part in parts]), torch.cat([part.labels for part in parts]))
        recipe = Recipe.of(self.job, task, len(rows), max(len(rows), self.preparation.rows))
        self._binding.load(weights)
        with TORCH_GENERATOR:
            objective, seed = (
                objective_for(self.preparation.target),
                derive_seed(self.job.seed, SERVER, task.round),
            )
            descent = Minibatches(self._model, rows.for_model(self._model), objective, recipe, seed)
            train(descent, recipe, LocalRule(), seed, lambda: False)
        trained = self._binding.dump(allocate_all(layout.moving))
        (_, statistics, counters), start = layout.widen(trained), layout.widen_role(weights, "trainable")
        delta = layout.change(trained, weights)
        own = Update(
            site=SERVER,
            delta=delta,
            statistics=statistics,
            counters=counters,
            examples=len(rows),
            start=start,
        )
        return own if is_finite(delta) and is_finite(statistics) else None

    def details(self) -> dict[str, float]:
        return {"rows_gathered": sum(map(len, self._gathered.values()))}
