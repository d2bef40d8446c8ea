"""Raw data at a site, before the federation has agreed how to encode it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import xxhash

from fedcore.data.inputs import Inputs
from fedcore.preparation import InputSpec
from fedcore.tables import Table
from fedcore.tables.column import Indices
from fedcore.tables.table import stacked_tables


class Roles(NamedTuple):
    """The columns that are not features."""

    target: str = ""
    event: str | None = None
    site: str | None = None
    fold: str | None = None  # it says which rows are for training, validation and test


@dataclass(frozen=True)
class Samples:
    """The features are `inputs` if there are any, and otherwise the table's other columns."""

    table: Table
    inputs: Inputs | None = None
    roles: Roles = field(default_factory=Roles)

    def __len__(self) -> int:
        return len(self.table)

    @property
    def spec(self) -> InputSpec:
        return self.inputs.spec if self.inputs else InputSpec()

    def take(self, rows: Indices) -> "Samples":
        if len(rows) == len(self) and (rows == np.arange(len(rows))).all():
            return self
        return replace(self, table=self.table.take(rows), inputs=self.inputs and self.inputs.take(rows))


def stacked_samples(parts: Sequence[Samples], source: str) -> Samples:
    first = parts[0]
    if len(parts) == 1:
        return first
    inputs = first.inputs and first.inputs.stacked([part.inputs for part in parts if part.inputs])
    return Samples(stacked_tables([part.table for part in parts], source), inputs, first.roles)


def fingerprint(parts: Sequence[Samples]) -> str:
    """Equal at two machines that have read the same set."""
    digest = xxhash.xxh3_128()
    for part in parts:
        arrays = [array for column in part.table for array in (column.values, column.meanings)]
        for array in [*arrays, *(part.inputs.arrays.values() if part.inputs else ())]:
            digest.update(b"" if array is None else np.ascontiguousarray(array).data)
    return digest.hexdigest()


class Holding(NamedTuple):
    """One site's samples, and which of them serve what."""

    samples: Samples
    train: Indices
    validation: Indices
    test: Indices
