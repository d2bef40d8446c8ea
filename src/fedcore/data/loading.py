"""From a --data value to labelled samples."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedcore import extras
from fedcore.data.dataset import Dataset, Parts, dataset_of
from fedcore.data.folders import read_shares
from fedcore.data.labels import is_labelled
from fedcore.data.samples import Roles, Samples
from fedcore.data.splits import fold_column
from fedcore.defaults import DEFAULTS, GENERATED, TABLE, split_data
from fedcore.errors import BadData, Refused
from fedcore.job import Job
from fedcore.tables import Reading
from fedcore.text import listing, nearest_to, plural

logger = logging.getLogger(__name__)


def path_in(spec: str) -> Path:
    """Raises Refused if nothing is there."""
    name, rest = split_data(spec)
    path = Path(rest).expanduser()
    if name in GENERATED or (rest and path.exists()):
        return path
    if not rest:
        raise Refused(f"--data {spec} names no file. Write FORMAT:PATH, or the path of a table.")
    word = spec.partition(":")[0]
    like = nearest_to(word, DEFAULTS, likeness=0.75) if name == TABLE else None
    advice = f"Did you mean '{like}'?" if like else "Paths are relative to the current folder."
    raise Refused(f"There is no file or folder {path}. {advice}")


def load(spec: str, job: Job, reading: Reading, *, unlabelled: bool = False) -> Parts:
    """`spec` is in the job's format. It is the job's own --data, or a site's."""
    dataset, path = dataset_of(spec), path_in(spec)
    if dataset.extra:
        extras.require(dataset.extra)
    reading = replace(reading, expected=[job.target] if job.target else dataset.targets)
    shares = None if split_data(spec)[0] in GENERATED else read_shares(path, split_data(spec)[0], reading)
    parts = shares or dataset.read(path, reading, job)
    parts = {name: _with_roles(part, dataset, job, unlabelled) for name, part in parts.items()}
    return parts if unlabelled else {name: _labelled(part) for name, part in parts.items()}


def _with_roles(samples: Samples, dataset: Dataset, job: Job, unlabelled: bool) -> Samples:
    table = samples.table
    target = job.target or table.first_of(dataset.targets)
    if not target and not unlabelled:
        raise BadData(
            f"Say which column of {table.source} to predict, with --target. "
            f"It has {listing((column.name for column in table), most=30)}.",
            "the job names no --target",
        )
    if target and job.task == "classification" and table[target].problem:  # then its numbers are only names
        table = table.adding(replace(table[target], kind="text", problem=None))
    event, site = job.event or dataset.event, job.site_column or table.first_of(dataset.site_columns)
    return replace(
        samples,
        table=table,
        roles=Roles(
            table[target].name if target else "", event and table[event].name, site, fold_column(table)
        ),
    )


def _labelled(samples: Samples) -> Samples:
    rows, source, target = np.flatnonzero(is_labelled(samples)), samples.table.source, samples.roles.target
    if not len(rows):
        raise BadData(f"No row of {source} has a value for '{target}'.", f"its column '{target}' is empty")
    if lacking := len(samples) - len(rows):
        logger.warning("%s: left out %s with no value for '%s'.", source, plural(lacking, "row"), target)
    return samples.take(rows)
