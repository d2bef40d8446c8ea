"""Devices of unequal speed for `bench`. A site waits out the rest of the time that its device would take."""

from collections.abc import Callable

import numpy as np

from fedcore.job import Job
from fedcore.pieces import NonNegative, Slot
from fedcore.randomness import generator

DEFAULT_SPEEDS = "lognormal:sigma=1"

SPEEDS: Slot[Callable[[np.random.Generator], float]] = Slot("speeds", inputs=1)


@SPEEDS.register("lognormal")
def lognormal(random: np.random.Generator, *, sigma: NonNegative = 1, median: NonNegative = 1e-4) -> float:
    """Seconds for each row of each epoch, spread log-normally around the median."""
    return median * random.lognormal(0, sigma)


@SPEEDS.register("equal")
def equal(random: np.random.Generator) -> float:
    """Every site runs as fast as this machine allows."""
    return 0.0


def seconds_per_row(job: Job) -> list[float]:
    draw = SPEEDS.build(job.speeds or DEFAULT_SPEEDS)
    return [draw(generator(job.seed, "speed", share)) for share in range(job.clients)]
