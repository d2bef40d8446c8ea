"""A party's own table. It prepares its columns by itself, since no other party has them."""

from copy import copy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedcore.data import Holding, Samples
from fedcore.data.labels import is_labelled
from fedcore.data.samples import Roles
from fedcore.data.splits import fold_column
from fedcore.job import LISTS, Job
from fedcore.preparation import Preparation, Target
from fedcore.preparing.alone import prepare_alone
from fedcore.preparing.encoding import encode, labels_of
from fedcore.preparing.findings import Inspector
from fedcore.preparing.scaling import NoColumns
from fedcore.tables import Column, Table
from fedcore.tables.column import Indices

STAND_IN = "(no label)"  # the survey wants a target, and most parties have none


class OwnColumns:
    def __init__(self, table: Table, key: str, job: Job, target: str | None) -> None:
        """A party holds labels if its table has the job's target, or if it names one."""
        self._job, self._key = job, key
        self.named = [name for option in LISTS for name in getattr(job, option) if name in table]
        target = table[target].name if target else table.first_of([job.target] if job.target else [])
        event = table[job.event].name if target and job.event else None
        if target and job.task == "classification" and table[target].problem:
            table = table.adding(replace(table[target], kind="text", problem=None))
        self.samples = Samples(table, roles=Roles(target or "", event))
        self.holds_labels = bool(target)

    def keep(self, rows: Indices) -> "OwnColumns":
        """Those that all parties have, in their common order."""
        kept = copy(self)
        kept.samples = self.samples.take(rows)
        return kept

    def labelled(self) -> np.ndarray[tuple[int, ...], np.dtype[np.bool_]]:
        return is_labelled(self.samples)

    def label_inspector(self, own: Indices, train: Indices) -> Inspector:
        """Of the labels alone, in the rows `own`."""
        table, roles = self.samples.table, self.samples.roles
        labels = Table([table[name] for name in roles if name], len(table), table.source)
        places = np.flatnonzero(np.isin(own, train))
        return Inspector(Holding(Samples(labels.take(own), roles=roles), places, own[:0], own[:0]), self._job)

    def labels(self, rows: Indices, target: Target) -> Tensor:
        """Zero outside `rows`."""
        known = labels_of(self.samples.take(rows), target)
        known = known.float() if known.is_floating_point() else known
        return known.new_zeros(len(self.samples), *known.shape[1:]).index_copy_(
            0, torch.from_numpy(rows), known
        )

    def prepare(self, train: Indices) -> Preparation | None:
        """None if a label holder has no other column to give."""
        table, job = self.samples.table, self._job
        aside = [
            self._key,
            *filter(None, self.samples.roles),
            job.site_column or "",
            fold_column(table) or "",
        ]
        table = table.without(*aside).adding(Column(STAND_IN, "number", np.arange(len(table)) / 3))
        lists = {option: tuple(name for name in getattr(job, option) if name in table) for option in LISTS}
        own = job.model_copy(update=lists | {"task": "regression", "event": None, "data": "table"})
        try:
            return prepare_alone(
                Holding(Samples(table, roles=Roles(STAND_IN)), train, train[:0], train[:0]), own
            )
        except NoColumns:
            if self.holds_labels:
                return None
            raise


def inputs_of(samples: Samples, preparation: Preparation | None) -> Tensor:
    if preparation is None:
        return torch.zeros(len(samples), 1)
    return encode(samples, np.arange(len(samples)), torch.empty(len(samples)), preparation).inputs
