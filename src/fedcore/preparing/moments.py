"""The sums from which a column is scaled. A site takes them so that they show no single value."""

import math
from typing import NamedTuple

import numpy as np

from fedcore.tables.column import Floats

FEWEST_VALUES = 10  # a site with fewer rows, or fewer values in a column, gives no statistics of them
COMMON = 5  # a value that fewer rows share is rare
STANDS_OUT = 5


class Moments(NamedTuple):
    rows: float = 0.0
    gaps: float = 0.0
    total: float = 0.0
    squares: float = 0.0
    magnitudes: float = 0.0
    log_total: float = 0.0
    log_squares: float = 0.0

    def spread(self, *, log: bool = False) -> tuple[float, float]:
        """The mean and the standard deviation, which is 0 if rounding could account for it."""
        total, squares = (self.log_total, self.log_squares) if log else (self.total, self.squares)
        mean = total / max(self.rows, 1)
        variance = squares / max(self.rows, 1) - mean**2
        return mean, math.sqrt(variance) if variance > 1e-14 * mean**2 else 0.0


def signed_log(values: Floats) -> Floats:
    logs: Floats = np.copysign(np.log1p(np.abs(values)), values)
    return logs


def moments_of(column: Floats) -> Moments:
    values = column[~np.isnan(column)].astype(np.float64)
    if len(values) < FEWEST_VALUES:
        return Moments(gaps=len(column) if len(column) >= FEWEST_VALUES else 0)
    gaps = len(column) - len(values)
    # Up to four values that lie far beyond all others would show through the sums, so they stay out.
    # In a column that is otherwise constant, these are the rare values.
    sample = values[:: 1 + len(values) // 100_000]
    distances = np.abs(values - np.partition(sample, len(sample) // 2)[len(sample) // 2])
    values = values[distances <= STANDS_OUT * np.partition(distances, -COMMON)[-COMMON]]
    logs = signed_log(values)
    sums = values.sum(), np.square(values).sum(), np.abs(values).sum(), logs.sum(), np.square(logs).sum()
    return Moments(len(values), gaps, *map(float, sums))
