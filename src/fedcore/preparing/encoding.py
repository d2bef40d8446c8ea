"""Raw samples as tensors, in the way that the federation agreed. Training and prediction share it."""

import numpy as np
import torch
from torch import Tensor

from fedcore.data import Holding, Rows, Samples
from fedcore.data.labels import events
from fedcore.errors import BadData
from fedcore.preparation import Feature, Preparation, Target
from fedcore.preparing.moments import signed_log
from fedcore.tables import Column, Table
from fedcore.tables.column import Indices
from fedcore.tables.spelling import quoted
from fedcore.text import listing, nearest_to

FARTHEST = 8.0  # standard deviations; a typing error then moves a row no further than a real extreme does


def column_of(table: Table, feature: Feature) -> Column:
    if feature.name not in table:
        like = nearest_to(feature.name, (column.name for column in table))
        advice = (
            f"If {quoted(like)} is that column, rename it." if like else "Add it, even if it stays empty."
        )
        raise BadData(
            f"{table.source} has no column {quoted(feature.name)}, which the model needs. {advice}",
            f"its data has no column {quoted(feature.name)}. It can add one, or the job can --drop it",
        )
    return table[feature.name]


def labels_of(samples: Samples, target: Target) -> Tensor:
    """A class's number; a standardised quantity; or a time and whether the event happened."""
    column = samples.table[samples.roles.target]
    if target.task == "regression":
        return torch.from_numpy((column.numbers().astype(np.float64) - target.center) / target.scale)
    if target.task == "survival":
        if ((times := column.numbers()) < 0).any():
            problem = f"column {quoted(column.name)} has a negative time"
            raise BadData(f"The {problem}. Correct it.", f"its {problem}")
        return torch.from_numpy(np.column_stack([times, events(samples.table[samples.roles.event or ""])]))
    codes = column.codes_in(target.classes)
    if (codes < 0).any():
        strangers = column.take(np.flatnonzero(codes < 0)).levels().spellings
        raise BadData(
            f"Column {quoted(column.name)} has {listing(strangers)}, but the run began with the classes "
            f"{listing(target.classes)}. Rename or remove those rows, or start a new run with this site.",
            f"its column {quoted(column.name)} has a class that the run began without",
        )
    return torch.from_numpy(codes)


def encode(samples: Samples, rows: Indices, labels: Tensor, preparation: Preparation) -> Rows:
    if samples.spec.kind != preparation.inputs.kind:
        problem = f"is of kind '{samples.spec.kind}', and the model takes '{preparation.inputs.kind}'"
        raise BadData(f"{samples.table.source} {problem}.", f"its data {problem}")
    if samples.inputs:
        return samples.inputs.encoded(rows, labels, preparation.inputs)
    matrix, start = np.zeros((preparation.shape[0], len(rows)), np.float32), 0
    for feature in preparation.features:
        _fill(matrix[start : start + feature.width], column_of(samples.table, feature), rows, feature)
        start += feature.width
    matrix *= preparation.gain
    return Rows(torch.from_numpy(matrix).T.contiguous(), labels)


def _fill(
    inputs: np.ndarray[tuple[int, ...], np.dtype[np.float32]], column: Column, rows: Indices, feature: Feature
) -> None:
    if feature.kind == "category":  # a gap, or a value that was nowhere common, is all zeros
        codes = column.take(rows).codes_in(feature.levels)
        inputs[codes[codes >= 0], np.flatnonzero(codes >= 0)] = 1
        return
    values = column.numbers(feature.kind)[rows].astype(np.float64)
    standard = ((signed_log(values) if feature.log else values) - feature.center) / feature.scale
    gaps = np.isnan(values)
    inputs[0] = np.where(gaps, 0, standard.clip(-FARTHEST, FARTHEST))
    inputs[1:] = gaps


def encode_holding(
    holding: Holding, preparation: Preparation, random: np.random.Generator | None
) -> list[Rows]:
    """The training, validation and test rows. Without `random`, benign rows are not thinned."""
    target, (samples, train, *others) = preparation.target, holding
    labels = labels_of(holding.samples, target)
    if random and target.benign_kept < 1:
        benign = random.permutation(np.flatnonzero(labels.numpy()[holding.train] == target.benign))
        train = np.delete(train, benign[int(np.ceil(len(benign) * target.benign_kept)) :])
    labels = labels.float() if labels.is_floating_point() else labels
    if samples.inputs:
        return [encode(samples, rows, labels[rows], preparation) for rows in (train, *others)]
    rows, sizes = (
        np.concatenate([train, *others]),
        [len(train), *map(len, others)],
    )  # one pass over the columns
    whole = encode(samples, rows, labels[rows], preparation)
    return list(map(Rows, whole.inputs.split(sizes), whole.labels.split(sizes)))
