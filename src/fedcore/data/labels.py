"""The target column: what kind it is, which rows have a value, and how rows are stratified by it."""

import re

import numpy as np
from numpy.typing import NDArray

from fedcore.data.samples import Samples
from fedcore.errors import BadData
from fedcore.tables import Column, name_key
from fedcore.tables.column import Floats, Indices
from fedcore.tables.spelling import quoted

FEW_CLASSES = 10  # up to this many numbers are classes; more are a quantity
STRATA = 10

_NAMES_A_CLASS = re.compile(r"(.* )?(label|class|category|code)")
_EVENTS = dict.fromkeys(["1", "y", "event", "dead", "death", "died", "deceased"], 1.0) | dict.fromkeys(
    ["0", "n", "censored", "alive", "living"], 0.0
)


def holds_codes(column: Column, most: int) -> bool:
    """Whether its numbers are so few that they may stand for categories."""
    if column.kind != "number" or column.problem:
        return False
    numbers = column.numbers()
    if len(np.unique(numbers[: 100 * most])) > most + 1:
        return False
    distinct = np.unique(numbers[~np.isnan(numbers)])
    return len(distinct) <= min(FEW_CLASSES, max(2, len(numbers) // 10)) or (
        len(distinct) <= most and bool((distinct == np.floor(distinct)).all())
    )


def holds_classes(target: Column) -> bool:
    most = len(target) // 3 if _NAMES_A_CLASS.fullmatch(name_key(target.name)) else 0
    return target.kind == "text" or holds_codes(target, max(FEW_CLASSES, most))


def events(column: Column) -> Floats:
    """1 where the event happened, 0 where the row is censored, and NaN for a gap."""
    levels = column.levels()
    keys = [key.partition(":")[0] for key in levels.keys]  # cBioPortal writes 1:DECEASED
    for key, spelling in zip(keys, levels.spellings, strict=True):
        if key not in _EVENTS:
            raise BadData(
                f"Column {quoted(column.name)} has {quoted(spelling)}. "
                "Write 1 where the event happened, and 0 where the row is censored.",
                f"its column {quoted(column.name)} holds values other than 0 and 1",
            )
    flags: Floats = np.array([*(_EVENTS[key] for key in keys), np.nan])[levels.codes]
    return flags


def is_labelled(samples: Samples) -> NDArray[np.bool_]:
    target, event = samples.table[samples.roles.target], samples.roles.event
    if target.kind == "text":
        labelled: NDArray[np.bool_] = target.levels().codes >= 0
    else:
        labelled = ~np.isnan(target.numbers(target.kind))
    return labelled & ~np.isnan(events(samples.table[event])) if event else labelled


def strata(samples: Samples) -> Indices:
    """Each row's class, event or decile, numbered in a way that no spelling changes."""
    if not samples.roles.target:
        return np.zeros(len(samples), np.int64)
    target = samples.table[samples.roles.target]
    if samples.roles.event:
        return np.where(events(samples.table[samples.roles.event]) == 1, 1, 0)
    if target.kind == "text":
        levels = target.levels()
        ranks: Indices = np.argsort(np.argsort(levels.keys))[levels.codes]
        return ranks
    numbers = target.numbers(target.kind)
    if holds_classes(target):
        places: Indices = np.unique(numbers, return_inverse=True)[1]
        return places
    deciles: Indices = np.searchsorted(np.nanquantile(numbers, np.arange(1, STRATA) / STRATA), numbers)
    return deciles
