"""Agreeing on an encoding under privacy for each record. docs/privacy.md describes the steps.

The levels of a number are the powers of two that many values lie just beyond. They give it a range, and
noisy sums within that range then give its centre and scale.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedcore.data import Holding
from fedcore.data.identifiers import is_named_identifier, is_named_prose
from fedcore.errors import Refused
from fedcore.job import Job
from fedcore.keystream import Keystream
from fedcore.preparation import MAX_VALUE_LENGTH, Feature, Finding, Levels, Preparation, Sums, Target
from fedcore.preparing import levels, scaling
from fedcore.preparing.agreement import revised
from fedcore.preparing.encoding import column_of
from fedcore.preparing.findings import MOST_LEVELS, Inspector
from fedcore.preparing.moments import signed_log
from fedcore.privacy.promises import Record
from fedcore.tables import Column, value_key
from fedcore.tables.column import Floats
from fedcore.tables.spelling import tidy

MOMENTS = 3  # how many values there are, their sum and their squares, with the range as -1 to 1
LOGARITHM_BEYOND = 2**8  # the ratio of a range's largest level to its smallest
RARE = "too few rows share a value for a private survey"
ADVICE = "Describe the columns with --public FILE, or raise epsilon."
PIXELS = {"mean": (0.5,), "deviation": (0.25,)}


class Range(NamedTuple):
    middle: float
    half: float
    log: bool

    @classmethod
    def of(cls, powers: Sequence[str], *, may_log: bool) -> "Range":
        try:
            edges = np.array([float(power) * end for power in powers for end in (1, 2)] or [0.0])
        except ValueError:
            edges = np.zeros(1)
        edges = np.nan_to_num(edges).clip(-1e50, 1e50)
        sizes = np.abs(edges[edges != 0])
        if log := bool(may_log and len(sizes) and sizes.max() > LOGARITHM_BEYOND * max(1, sizes.min())):
            edges = signed_log(edges)
        return cls(float(edges.max() + edges.min()) / 2, float(edges.max() - edges.min()) / 2, log)


def _ranges(draft: Preparation) -> dict[str, Range]:
    """Of the features that are numbers, and last of a target that is one."""
    numbers = (feature for feature in draft.features if feature.kind != "category")
    found = {feature.name: Range.of(feature.levels, may_log=feature.kind == "number") for feature in numbers}
    if draft.target.task != "classification":
        found[draft.target.name] = Range.of(draft.target.classes, may_log=False)
    return found


class PrivateInspector(Inspector):
    """Names and kinds of columns count as public. Each row adds at most 1 to any other figure."""

    def __init__(self, holding: Holding, job: Job, promise: Record, rows: int, noise: Keystream) -> None:
        super().__init__(holding, job)
        self._promise, self._rows, self._noise = promise, rows, noise

    def _judge_values(self, column: Column) -> Finding:
        if is_named_identifier(column):
            return "identifier"
        return "free text" if column.kind == "text" and is_named_prose(column) else column.kind

    def levels(self, draft: Preparation) -> Levels:
        from scipy.special import ndtri

        promise, columns = self._promise, len(draft.features) + 1
        deviation = promise.side_multiplier("levels") * math.sqrt(columns)
        chance = (promise.delta - promise.training_delta) / columns
        threshold = 1 - deviation * ndtri(chance)

        def common(column: Column, kind: str) -> tuple[str, ...]:
            names, counts = _tally(column.take(self._train), kind)
            noisy = counts + deviation * self._noise.normal(len(counts)).numpy()
            kept = (names[place] for place in np.argsort(-noisy)[:MOST_LEVELS] if noisy[place] > threshold)
            return tuple(sorted(name for name in kept if len(name) <= MAX_VALUE_LENGTH))

        target = self._table[self._roles.target]
        return Levels(
            features=tuple(common(column_of(self._table, f), f.kind) for f in draft.features),
            classes=common(target, "category" if draft.target.task == "classification" else "number"),
        )

    def sums(self, draft: Preparation) -> Sums:
        ranges, kinds = _ranges(draft), {feature.name: feature.kind for feature in draft.features}
        deviation, sums = _sums_deviation(self._promise, len(ranges)), []
        for name, (middle, half, log) in ranges.items():
            values = self._table[name].numbers("date" if kinds.get(name) == "date" else "number")[self._train]
            values = values[~np.isnan(values)].astype(np.float64)
            within = (((signed_log(values) if log else values) - middle) / (half or 1)).clip(-1, 1)
            exact = np.array([len(within), within.sum(), within @ within])
            sums.append(tuple((exact + deviation * self._noise.normal(MOMENTS).numpy()).tolist()))
        return Sums(features=tuple(sums), target=())


def _tally(column: Column, kind: str) -> tuple[Sequence[str], Floats]:
    if kind == "category":  # each spelling by itself, since which is commonest may turn on one row
        places, spellings = column.spelt()
        used, counts = np.unique(places[column.levels().codes >= 0], return_counts=True)
        by_spelling = Counter[str]()
        for place, count in zip(used.tolist(), counts.tolist(), strict=True):
            by_spelling[tidy(spellings[place])] += count
        return list(by_spelling), np.array(list(by_spelling.values()), float)
    values = column.numbers("date" if kind == "date" else "number")
    mantissas, exponents = np.frexp(values[~np.isnan(values)].astype(np.float64))
    powers, counts = np.unique(np.ldexp(np.sign(mantissas), exponents - 1) + 0.0, return_counts=True)
    return list(map(repr, powers.tolist())), counts.astype(float)


def _sums_deviation(promise: Record, columns: int) -> float:
    return promise.side_multiplier("sums") * math.sqrt(MOMENTS * columns)


class PrivateSurvey(scaling.Survey):
    """The server's half."""

    def __init__(self, promise: Record, sites: int) -> None:
        self._promise, self._sites = promise, sites

    def with_levels(
        self, found: Mapping[str, Levels], draft: Preparation, job: Job, remarks: list[str]
    ) -> Preparation:
        classes = sorted({name for own in found.values() for name in own.classes})
        if len(set(map(value_key, classes))) < (2 if draft.target.task == "classification" else 1):
            raise Refused(f"The values of '{draft.target.name}' cannot be found: {RARE}. {ADVICE}")
        empty = {f.name: RARE for n, f in enumerate(draft.features) if not _any_level(found, n)}
        agreed = levels.with_levels(found, draft, job, [])
        target = agreed.target
        if target.task != "classification":
            target = target.model_copy(update={"classes": tuple(classes[: levels.MOST_LEVELS])})
        features = [feature for feature in agreed.features if feature.name not in empty]
        return revised(draft, empty, features=features, target=target)

    def lengths(self, draft: Preparation) -> list[int]:
        return [*[MOMENTS] * len(_ranges(draft)), 0]

    def with_sums(
        self, found: Mapping[str, Sums], draft: Preparation, job: Job, remarks: list[str]
    ) -> Preparation:
        ranges, scales = _ranges(draft), {}
        noise = _sums_deviation(self._promise, len(ranges)) * math.sqrt(self._sites)
        totals = np.sum([sums.features for sums in found.values()], axis=0) if ranges else ()
        for (name, (middle, half, log)), (rows, total, squares) in zip(ranges.items(), totals, strict=True):
            rows = max(rows, noise)
            mean = float(np.clip(total / rows, -1, 1))
            variance = float(np.clip(squares / rows - mean**2, min(1, noise / rows), 1))
            if half:
                scales[name] = {
                    "center": middle + half * mean,
                    "scale": half * math.sqrt(variance),
                    "log": log,
                }
        flat = {name: "nearly always the same" for name in ranges if name not in scales}
        features = [_scaled(feature, scales) for feature in draft.features if feature.name not in flat]
        if draft.target.name in flat or (draft.inputs.kind == "table" and not features):
            raise Refused(f"No column is left to learn from: {RARE}. {ADVICE}")
        inputs = draft.inputs.model_copy(update=PIXELS) if draft.inputs.kind == "images" else draft.inputs
        target = _scaled_target(draft.target, scales)
        gain = scaling.gain_for(features)
        return revised(draft, flat, features=features, target=target, inputs=inputs, gain=gain)


def _any_level(found: Mapping[str, Levels], place: int) -> bool:
    return any(own.features[place : place + 1] != ((),) for own in found.values())


def _scaled(feature: Feature, scales: Mapping[str, Mapping[str, float]]) -> Feature:
    if feature.kind == "category":
        return feature.model_copy(update={"shares": (1 / len(feature.levels),) * len(feature.levels)})
    return feature.model_copy(update={"levels": (), **scales[feature.name]})


def _scaled_target(target: Target, scales: Mapping[str, Mapping[str, float]]) -> Target:
    if target.task == "classification":
        return target
    return target.model_copy(
        update={"classes": (), **{k: scales[target.name][k] for k in ("center", "scale")}}
    )
