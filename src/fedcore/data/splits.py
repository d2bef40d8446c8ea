"""A site's training, validation and test rows."""

import numpy as np

from fedcore.data.identifiers import subjects
from fedcore.data.labels import strata
from fedcore.data.samples import Holding, Samples
from fedcore.tables import Table
from fedcore.tables.column import Indices

TRAIN, VALIDATION, TEST = range(3)
FEWEST_GROUPS = 10  # with fewer, no subject would be left for testing
FOLDS = {"train": TRAIN, "training": TRAIN, "test": TEST, "testing": TEST} | dict.fromkeys(
    ["val", "valid", "validation"], VALIDATION
)


def fold_column(table: Table) -> str | None:
    """The column in which a file gives its own split."""
    for name in ("fold", "split", "subset", "set"):
        if name in table and table[name].kind == "text" and set(table[name].levels().keys) <= FOLDS.keys():
            return name
    return None


def split(samples: Samples, random: np.random.Generator) -> Holding:
    """The file's own split if it has one. All rows about one subject stay on one side."""
    groups = subjects(samples.table)
    folds = deal(
        strata(samples), groups if groups is not None and groups.max() + 1 >= FEWEST_GROUPS else None, random
    )
    if samples.roles.fold:
        levels = samples.table[samples.roles.fold].levels()
        given = np.array([*(FOLDS[key] for key in levels.keys), TRAIN])[levels.codes]
        if VALIDATION not in given and (given[folds != VALIDATION] == TRAIN).any():
            given[(given == TRAIN) & (folds == VALIDATION)] = VALIDATION
        folds = given if TRAIN in given else folds
    return Holding(samples, *(np.flatnonzero(folds == fold) for fold in (TRAIN, VALIDATION, TEST)))


def deal(labels: Indices, groups: Indices | None, random: np.random.Generator) -> Indices:
    """80/10/10, to within one row or group overall and in every class.

    Rows are lined up by class and dealt out in tens. Unlike splitting class by class, this also works
    when most classes have only a row or two.
    """
    if groups is not None:
        _, firsts, members = np.unique(groups, return_index=True, return_inverse=True)
        in_order = np.argsort(firsts)
        return deal(labels[firsts[in_order]], None, random)[np.argsort(in_order)][members]
    order = np.lexsort((random.random(len(labels)), random.permutation(labels.max() + 1)[labels]))
    place, folds = np.arange(len(labels)) % 10, np.empty(len(labels), np.int64)
    folds[order] = np.select([place == 4, place == 9], [VALIDATION, TEST], TRAIN)
    return folds


def dealt_to_training(rows: int) -> int:
    return rows - (rows + 5) // 10 - rows // 10
