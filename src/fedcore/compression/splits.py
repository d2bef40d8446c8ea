"""Splitting a model, so that only part of it travels."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from pydantic import PositiveInt
from torch import Tensor

from fedcore.aggregation import Aggregate, Aggregator, Update, Wrapping
from fedcore.aggregation.cache import Cache
from fedcore.errors import Refused
from fedcore.layout import Layout
from fedcore.messages import Entry
from fedcore.pieces import Slot


class Split:
    """The whole model, every time."""

    by_class = False  # each update comes with the site's rows of each class

    def prepare(self, layout: Layout, classes: int) -> None:
        """Called at both ends before training. It may raise Refused."""

    def entries(self, round_number: int, counts: Tensor | None) -> Tensor | None:
        """A mask of the trainable entries that a site uploads, or None for all.

        Unless it is `by_class`, the site downloads no others either, and goes on with its own.
        """
        return None

    def around(self, rule: Aggregator) -> Aggregator:
        return rule


SPLITS: Slot[Split] = Slot("split", base=Split)


def _layers(layout: Layout) -> dict[str, list[Entry]]:
    """The trainable entries by layer. A layout has no order, so numbers in the names stand for depth."""
    layers: dict[str, list[Entry]] = {}
    for entry in layout.entries:
        if entry.role == "trainable":
            layers.setdefault(entry.name.rpartition(".")[0], []).append(entry)
    return dict(sorted(layers.items(), key=lambda pair: re.sub(r"\d+", lambda n: n[0].zfill(9), pair[0])))


def _axes(layer: list[Entry]) -> int:
    return max(len(entry.shape) for entry in layer)


@SPLITS.register("layerwise")
@dataclass(kw_only=True)
class Layerwise(Split):
    """Deep layers travel only in the last `deep_rounds` of each `period` (Chen, Sun and Jin 2020)."""

    period: PositiveInt = 15
    deep_rounds: PositiveInt = 5
    deep: str | None = None  # patterns of names, such as fc*|head.*; by default the dense layers

    def prepare(self, layout: Layout, classes: int) -> None:
        layers = list(_layers(layout).values())
        if self.deep:
            patterns = self.deep.split("|")
            deep = [e for layer in layers for e in layer if any(fnmatchcase(e.name, p) for p in patterns)]
        else:
            dense = [layer for layer in layers if _axes(layer) == 2]
            has_convolutions = any(_axes(layer) > 2 for layer in layers)
            deep = [entry for layer in dense[0 if has_convolutions else 1 :] for entry in layer]
        self._is_shallow = torch.ones(layout.trainable_size, dtype=torch.bool)
        for entry in deep:
            self._is_shallow[layout.span(entry.name)] = False
        if self._is_shallow.all() or not self._is_shallow.any():
            raise Refused(
                "--split layerwise needs both shallow and deep layers. Name the deep ones, as in "
                f"layerwise:deep={layers[-1][-1].name}, or use a model with more layers."
            )

    def entries(self, round_number: int, counts: Tensor | None) -> Tensor | None:
        """The first period is all deep, as in the paper: otherwise those layers would begin untrained."""
        is_deep = round_number <= self.period or -round_number % self.period < self.deep_rounds
        return None if is_deep else self._is_shallow


@SPLITS.register("branches")
@dataclass(kw_only=True)
class Branches(Split):
    """Each class's row of the output layer comes only from the sites that hold the class (ours)."""

    by_class = True

    head: str | None = None  # the output layer's name; by default the last with a row for each class

    def prepare(self, layout: Layout, classes: int) -> None:
        if classes < 2:
            raise Refused("--split branches needs a target with classes.")
        fitting = {
            name: layer
            for name, layer in _layers(layout).items()
            if _axes(layer) == 2 and all(entry.shape[:1] == (classes,) for entry in layer)
        }
        if not (heads := [layer for name, layer in fitting.items() if self.head in (None, name)]):
            known = f" These have: {', '.join(fitting)}." if fitting else ""
            raise Refused(
                f"--split branches finds no such layer with a row for each of {classes} classes.{known}"
            )
        spans = [layout.span(entry.name) for entry in heads[-1]]
        self.places = torch.cat([torch.arange(s.start, s.stop).view(classes, -1) for s in spans], dim=1)
        self._size = layout.trainable_size

    def entries(self, round_number: int, counts: Tensor | None) -> Tensor:
        assert counts is not None
        return torch.ones(self._size, dtype=torch.bool).index_fill_(
            0, self.places[counts == 0].flatten(), False
        )

    def around(self, rule: Aggregator) -> Aggregator:
        if rule.needs_cohort:
            raise Refused(
                "--split branches merges the output layer by its own weights, which would get round a rule "
                "that compares updates.",
                {"aggregator": "fedavg"},
            )
        return Merging(rule, self)


class Merging(Wrapping):
    """A branch is the mean of its holders' latest, by their rows of the class times their accuracy."""

    def __init__(self, rule: Aggregator, split: Branches) -> None:
        super().__init__(rule)
        self._split, self._branches = split, Cache()
        self._new: dict[str, tuple[Tensor, Tensor]] = {}
        self.more_parts = {"branches": self._branches}

    def add(self, update: Update) -> None:
        if update.counts is not None and update.start is not None:
            places, accuracy = self._split.places, min(1, max(0.01, update.metrics.get("accuracy", 0.5)))
            branches = update.start[places] + update.delta[places]
            self._new[update.site] = branches, update.counts[:, None].float() * accuracy
        super().add(update)

    def reset(self) -> None:
        super().reset()
        self._new = {}

    def result(self) -> Aggregate:
        for site, (branches, weights) in self._new.items():
            self._branches.put(site, branches, weights)
        result, present = super().result(), self.overview.weights[self._split.places]
        result.delta[self._split.places] = self._branches.mean(otherwise=present) - present
        return result
