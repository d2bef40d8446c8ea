"""SHAP and LIME for rows that are here. Nothing is sent anywhere."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedcore.data import Samples
from fedcore.errors import Refused
from fedcore.explain.games import Game
from fedcore.explain.pooling import Pool
from fedcore.explain.shapley import Attributions, attribute
from fedcore.explain.sums import group_means
from fedcore.explain.surrogate import Agreement, Fit, Surrogate, agreement
from fedcore.preparation import Feature
from fedcore.preparing.moments import FEWEST_VALUES

if TYPE_CHECKING:
    from pandas import DataFrame, Series

MOST_ROWS = 1000  # of a longer file, an even sample is explained
LIME_SAMPLES = 5000
ROWS_COMPARED = 20


@dataclass(frozen=True, repr=False)
class Explanation:
    """Attributions are towards each row's predicted class, or in the units of the predicted quantity."""

    game: Game
    samples: Samples
    usable: NDArray[np.int64]  # the place in `samples` of each of the game's rows
    index: NDArray[Any]  # what the caller calls each row of `samples`

    def __post_init__(self) -> None:
        if not len(self.usable):
            raise Refused(f"{self.samples.table.source} has no row to explain.")
        if self.game.preparation.inputs.kind == "vectors" and len(self.usable) < FEWEST_VALUES:
            raise Refused(
                f"This model compares rows with the others in their file. Give {FEWEST_VALUES} or more."
            )

    @cached_property
    def _batch(self) -> Tensor:
        count = min(len(self.usable), MOST_ROWS, 4 * self.game.most_rows)
        return torch.linspace(0, len(self.usable) - 1, count, dtype=torch.float64).round().long()

    @cached_property
    def _found(self) -> Attributions:
        return attribute(self.game, self._batch, effort=2)

    @cached_property
    def shap(self) -> "DataFrame":
        """A row for each row that was explained, and a column for each feature."""
        import pandas

        return pandas.DataFrame(
            self._found.values.numpy(), self.index[self.usable[self._batch.numpy()]], self.game.names
        )

    @property
    def base(self) -> "Series[float]":
        """The typical row's score. Add a row of `shap` to get that row's own."""
        import pandas

        return pandas.Series(self._found.base.numpy(), self.shap.index)

    @cached_property
    def overall(self) -> dict[str, Any]:
        """As in a run's explanation.json."""
        pool = Pool(self.game.preparation)
        pool.add("here", 1, group_means(self.game, self._batch, self._found, private=False))
        return pool.result() or {}

    @property
    def importance(self) -> "Series[float]":
        """Mean absolute SHAP values, strongest first."""
        import pandas

        return pandas.Series(self.overall["importance"], self.game.names).sort_values(
            ascending=False, kind="stable"
        )

    @cached_property
    def agreement(self) -> Agreement | None:
        """Of SHAP and LIME, on the first rows. None where LIME does not apply."""
        if not self._surrogate:
            return None
        some = slice(ROWS_COMPARED)
        fits = self._surrogate.fits(self._batch[some], self._found.predicted[some], LIME_SAMPLES)
        return agreement(self._found.values[some], fits)

    @cached_property
    def _surrogate(self) -> Surrogate | None:
        return Surrogate(self.game) if Surrogate.suits(self.game) else None

    def row(self, position: int) -> "DataFrame":
        """One prediction, strongest feature first. `position` counts from 0.

        The columns are `shap`, and for a table `value`, LIME's `condition` and its weight `lime`.
        `attrs` has the `prediction`, the `base` score and LIME's `fidelity`.
        """
        import pandas

        batch = torch.from_numpy(np.flatnonzero(self.usable == position))
        if not len(batch):
            raise Refused(
                f"That row cannot be explained: the data has {len(self.samples):,}, less any unreadable."
            )
        found, target = attribute(self.game, batch, effort=12), self.game.preparation.target
        frame = pandas.DataFrame({"shap": found.values[0].numpy()}, self.game.names)
        frame.attrs = {"base": float(found.base), "prediction": self._prediction(batch)}
        if target.classes:
            frame.attrs["prediction"] = target.classes[int(found.predicted)]
        if self._surrogate:
            (fit,) = self._surrogate.fits(batch, found.predicted, LIME_SAMPLES)
            self._add_lime(frame, fit, position, self._surrogate.bounds(int(batch)))
        return frame.iloc[np.argsort(-frame["shap"].abs().to_numpy(), kind="stable")]

    @torch.no_grad()
    def _prediction(self, batch: Tensor) -> float:
        return float(self.game.objective.predictions(self.game.rows.outputs(self.game.model, batch).float()))

    def _add_lime(
        self, frame: "DataFrame", fit: Fit, position: int, bounds: list[tuple[float, float]]
    ) -> None:
        preparation, table, values, conditions = self.game.preparation, self.samples.table, [], []
        for feature, bound in zip(preparation.features, bounds, strict=False):
            places, spellings = table[feature.name].take(np.array([position])).spelt()
            values.append(spellings[places[0]])
            is_gap = (table[feature.name].take(np.array([position])).levels().codes < 0).all()
            conditions.append(
                "missing" if is_gap else _condition(feature, values[-1], bound, preparation.gain)
            )
        if values:
            frame.insert(0, "value", values)
            frame["condition"] = conditions
        frame["lime"], frame.attrs["fidelity"] = fit.weights.numpy(), fit.fidelity


def _condition(feature: Feature, value: str, bound: tuple[float, float], gain: float) -> str:
    if feature.kind == "category" or feature.is_flag:
        return f"is {value}"
    low, high = (_in_own_units(feature, end / gain) if math.isfinite(end) else None for end in bound)
    return f"{low} to {high}" if low and high else f"over {low}" if low else f"up to {high}"


def _in_own_units(feature: Feature, standard: float) -> str:
    value = standard * feature.scale + feature.center
    value = math.copysign(math.expm1(abs(value)), value) if feature.log else value
    if feature.kind == "date":
        return str(np.datetime64(math.floor(value), "D"))
    digits = max(0, 2 - math.floor(math.log10((abs(value) if feature.log else feature.scale) or 1)))
    return f"{value:,.{digits}f}"
