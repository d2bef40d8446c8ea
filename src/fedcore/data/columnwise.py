"""One table, as the parties of a vertical experiment."""

import numpy as np

from fedcore.data.inputs import Vectors
from fedcore.data.samples import Samples
from fedcore.errors import Refused
from fedcore.job import Job
from fedcore.presets import ONE_PARTY, POOLED
from fedcore.randomness import generator
from fedcore.tables import Column, Table
from fedcore.text import plural

ROW_KEY = "(row)"
USUAL_HOLDERS = {"cascade": 2, "afsgd-vp": None}  # None is all


def party_tables(whole: Samples, job: Job) -> list[Table]:
    """Neighbouring columns go to one party, each has its own order of rows, and the first have labels."""
    assert job.parties and job.vertical
    table, roles = whole.table, whole.roles
    if isinstance(whole.inputs, Vectors):
        table = table.adding(*(Column(f"x{n}", "number", own) for n, own in enumerate(whole.inputs.values.T)))
    elif whole.inputs:
        raise Refused(f"Vertical learning takes a table, and --data {job.data} is of {whole.spec.kind}.")
    key = table[job.key] if job.key else Column(ROW_KEY, "number", np.arange(len(table), dtype=np.float64))
    dropped = [table[name] for name in job.drop]
    features = list(table.without(key.name, *job.drop, *filter(None, roles)))
    if len(features) < job.parties:
        raise Refused(f"--data {job.data} has {plural(len(features), 'column')} for --parties {job.parties}.")
    shares = [[features[n] for n in own] for own in np.array_split(np.arange(len(features)), job.parties)]
    shares[0] += dropped
    if job.method in ONE_PARTY:
        shares = [features + dropped if job.method == POOLED else shares[0]]
    usual = USUAL_HOLDERS.get(job.vertical.partition(":")[0], 1)
    holders = min(len(shares), job.holders or usual or len(shares))
    owners = generator(job.seed, "holders").integers(holders, size=len(table))
    tables = []
    for place, columns in enumerate(shares):
        labels = [table[name] for name in (roles.target, roles.event) if name and place < holders]
        labels = [_only(own, (owners == place) | (usual is None)) for own in labels]
        own = Table([key, *columns, *labels], len(table), f"{table.source} (party {place + 1})")
        tables.append(own.take(generator(job.seed, "order", place).permutation(len(table))))
    return tables


def _only(column: Column, kept: np.ndarray[tuple[int, ...], np.dtype[np.bool_]]) -> Column:
    """With gaps in the other rows."""
    if column.spellings is None or column.meanings is None:
        return Column(column.name, column.kind, np.where(kept, column.values, np.nan), problem=column.problem)
    places = np.where(kept, column.values.astype(np.int64), len(column.spellings))
    spellings, meanings = np.append(column.spellings, ""), np.append(column.meanings, np.nan)
    return Column(column.name, column.kind, places, spellings, meanings, column.problem)
