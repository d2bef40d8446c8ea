"""Rows without labels: new ones to predict for, or the public ones on which models are compared."""

import os
from dataclasses import replace

import numpy as np
import torch

from fedcore.data import Rows, Samples
from fedcore.data.dataset import dataset_of
from fedcore.data.inputs import Graphs
from fedcore.data.loading import path_in
from fedcore.defaults import TABLE, split_data
from fedcore.errors import Refused
from fedcore.job import Job
from fedcore.preparation import Preparation
from fedcore.preparing.encoding import encode
from fedcore.randomness import generator
from fedcore.tables import Reading
from fedcore.tables.column import Indices


def read_unlabelled(file: str | os.PathLike[str], reading: Reading, preparation: Preparation) -> Samples:
    spec = os.fspath(file)
    path = path_in(spec if split_data(spec)[0] == preparation.format else f"{TABLE}:{spec}")
    names = [feature.name for feature in preparation.features]
    return dataset_of(preparation.format + ":").read_new(path, replace(reading, expected=names), preparation)


def usable_rows(samples: Samples) -> Indices:
    """A molecule that could not be read has no nodes."""
    return np.flatnonzero(
        samples.inputs.node_counts if isinstance(samples.inputs, Graphs) else np.ones(len(samples))
    )


def public_rows(job: Job, preparation: Preparation, most: int) -> Rows:
    """A sample, in random order."""
    assert job.public
    try:
        samples = read_unlabelled(job.public, Reading(), preparation)
        if len(rows := generator(job.seed, "public").permutation(usable_rows(samples))[:most]) < 2:
            raise Refused("it has under two rows. Add more.")
        return encode(samples, rows, torch.empty(len(rows)), preparation)
    except Refused as error:
        raise Refused(f"--public {job.public}: {error}") from None
