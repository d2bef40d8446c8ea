"""The aggregator slot, and the adapter that lifts a function from a matrix to a vector into it."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from fedcore.aggregation.base import Aggregate, Aggregator, Update
from fedcore.errors import FedcoreError
from fedcore.layout import allocate
from fedcore.pieces import Slot, parameters

Rule = TypeVar("Rule", bound=Callable[..., Tensor])


def needs(minimum: Callable[..., int], *, by_coordinate: bool = False) -> Callable[[Rule], Rule]:
    """Declare how many updates a rule needs, as a function of its parameters."""

    def declare(rule: Rule) -> Rule:
        defaults = {name: parameter.default for name, parameter in parameters(rule, inputs=1).items()}

        def fewest(**settings: Any) -> int:
            return minimum(**defaults | settings)

        @wraps(rule)
        def checked(updates: Tensor, *arguments: Any, **settings: Any) -> Tensor:
            settings |= dict(zip(defaults, arguments, strict=False))
            if updates.ndim != 2 or not updates.is_floating_point():
                raise ValueError(f"{rule.__name__} takes an (n, d) floating-point tensor")
            if any(isinstance(value, int) and value < 0 for value in settings.values()):
                raise ValueError(f"{rule.__name__} takes no negative parameters")
            if len(updates) < fewest(**settings):
                raise ValueError(f"{rule.__name__} needs {fewest(**settings)} updates, not {len(updates)}")
            return rule(updates.detach(), **settings)

        vars(checked).update(fewest=fewest, by_coordinate=by_coordinate)
        return cast(Rule, checked)

    return declare


class CohortAggregator(Aggregator):
    """Keeps every update, to combine them at the end."""

    needs_cohort = True

    def __init__(self) -> None:
        self._updates: list[Update] = []

    @abstractmethod
    def combine(self, updates: list[Update]) -> Aggregate:
        """Updates come in order of site, so that the order of arrival cannot show."""

    def add(self, update: Update) -> None:
        self._updates.append(update)

    def result(self) -> Aggregate:
        self._updates.sort(key=lambda update: update.site)
        return self.combine(self._updates)

    def reset(self) -> None:
        self._updates = []


class MatrixRule(CohortAggregator):
    """Applies a rule to the trainable entries, ignoring the row counts that sites claim."""

    def __init__(self, rule: partial[Tensor]) -> None:
        super().__init__()
        self._rule, self.by_coordinate = rule, getattr(rule.func, "by_coordinate", False)
        if fewest := getattr(rule.func, "fewest", None):
            self.minimum = fewest(**rule.keywords)

    def combine(self, updates: list[Update]) -> Aggregate:
        matrix = stacked(updates)
        delta = torch.as_tensor(self._rule(matrix), dtype=matrix.dtype)
        if delta.shape != matrix.shape[1:]:
            raise FedcoreError(
                f"The aggregator was given {list(matrix.shape)} and returned {list(delta.shape)}. "
                f"It must return one value for each column: [{matrix.shape[1]}]."
            )
        return with_median_buffers(delta, updates)


def stacked(updates: list[Update]) -> Tensor:
    """The discounted updates as rows. Each in the list is replaced by its row, which frees its own memory."""
    matrix = allocate(updates[0].delta.dtype, len(updates), len(updates[0].delta))
    for place, row in enumerate(matrix):
        torch.mul(updates[place].delta, updates[place].discount, out=row)
        updates[place] = replace(updates[place], delta=row, discount=1.0)
    return matrix


def with_median_buffers(delta: Tensor, updates: list[Update]) -> Aggregate:
    """So that a site that the rule shuts out cannot spoil the buffers instead."""
    statistics = torch.stack([update.statistics for update in updates])
    # The mean of the two middle values; torch.median alone gives the lower.
    middle = _lower_median(statistics) / 2 - _lower_median(-statistics) / 2
    return Aggregate(delta, middle, _lower_median(torch.stack([update.counters for update in updates])))


def _lower_median(rows: Tensor) -> Tensor:
    return rows.median(dim=0).values


AGGREGATORS: Slot[Aggregator] = Slot("aggregator", inputs=1, base=Aggregator, lift=MatrixRule)
