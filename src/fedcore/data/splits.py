from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fedcore.data.datasets import DATASETS, Indices, Rows
from fedcore.data.partitions import PARTITIONS
from fedcore.job import Job
from fedcore.randomness import generator


class Splits(NamedTuple):
    train: Rows
    validation: Rows
    test: Rows


def stratified_split(rows: Rows, random: np.random.Generator) -> Splits:
    """80/10/10, to within one row overall and in every class.

    Rows are lined up by class and dealt out in tens. Unlike splitting class by class, this also works
    when most classes have only a row or two.
    """
    classes, labels = np.unique(rows.labels.numpy(), return_inverse=True)
    order = np.lexsort((random.random(len(rows)), random.permutation(len(classes))[labels]))
    place = np.arange(len(rows)) % 10
    validation, test = place == 4, place == 9
    return Splits(*(rows.take(order[part]) for part in (~(validation | test), validation, test)))


def site_splits(job: Job, share: int) -> Splits:
    """One site's share of the job's data set."""
    rows, shares = _partitioned(job.data, job.partition, job.clients, job.seed)
    return stratified_split(rows.take(shares[share]), generator(job.seed, "split", share))


@lru_cache(maxsize=1)  # one process may host many sites
def _partitioned(data: str, partition: str, sites: int, seed: int) -> tuple[Rows, list[Indices]]:
    rows = DATASETS.build(data).load()
    return rows, PARTITIONS.build(partition)(rows.labels.numpy(), sites, generator(seed, "partition"))
