"""What a client runs on: its speed, its link, when it is online, and how often it drops a task."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from fedcore.client.choices import Offer
from fedcore.job import Job
from fedcore.messages import Task
from fedcore.pieces import NonNegative, Positive, Share, Slot, names_a_file
from fedcore.presets import POOLED
from fedcore.randomness import derive_seed, generator
from fedcore.sim.trace import read_trace
from fedcore.training import LOCAL_RULES

DEFAULT_SPEEDS = "lognormal:sigma=1"
FORWARD_SHARE = 1 / 3  # of a training step, that scoring a row takes
VALIDATION_SHARE = 1 / 8  # of the training rows
TIMED = ("train", "probe", "validate")
FEWEST_ROWS = 2  # of partial work

Sigma = Annotated[float, Field(ge=0, le=10)]
Random = np.random.Generator
Absences = Iterator[tuple[float, float]]  # from and until, in order


class Lot(np.random.Generator):
    """A device's own generator, which also knows where among the clients it is, from 0 to 1."""

    def __init__(self, job: Job, share: int, *purpose: str | int) -> None:
        super().__init__(np.random.PCG64(derive_seed(job.seed, "speed", *purpose)))
        self.place = (share + 0.5) / job.clients


SPEEDS: Slot[Callable[[Lot], float]] = Slot("speeds", inputs=1)
BANDWIDTHS: Slot[Callable[[Random], tuple[float, float]]] = Slot("bandwidth", inputs=1)
AVAILABILITIES: Slot[Callable[[Random], Absences]] = Slot("availability", inputs=1)


@SPEEDS.register("lognormal")
def lognormal(random: Random, *, sigma: Sigma = 1, median: NonNegative = 1e-4) -> float:
    """Seconds for each row of each epoch, spread log-normally around the median."""
    return median * random.lognormal(0, sigma)


@SPEEDS.register("equal")
def equal(random: Random, *, seconds: NonNegative = 1e-6) -> float:
    """The same seconds for each row at every site. The default is too little to slow bench down."""
    return seconds


@SPEEDS.register("stragglers")
def stragglers(
    random: Lot, *, share: Share = 0.3, times: Positive = 10, seconds: NonNegative = 1e-4
) -> float:
    """The last share of the clients take that many times as long. It pairs with --partition exclusive."""
    return seconds * (times if random.place > 1 - share else 1)


@BANDWIDTHS.register("lognormal")
def lognormal_link(
    random: Random, *, down: Positive = 20, up: Positive = 5, sigma: Sigma = 1
) -> tuple[float, float]:
    """Megabits a second, spread log-normally around these medians. With sigma=0 all links are equal."""
    factor = random.lognormal(0, sigma)
    return down * factor, up * factor


@AVAILABILITIES.register("exponential")
def exponential(random: Random, *, on: Positive = 60, off: Positive = 60) -> Absences:
    """Online and offline by turns, for exponentially distributed times with these means in seconds."""
    leaves = 0.0 if random.random() < off / (on + off) else random.exponential(on)
    while True:
        returns = leaves + random.exponential(off)
        yield leaves, returns
        leaves = returns + random.exponential(on)


class Device(NamedTuple):
    seconds_per_row: float
    down: float = math.inf  # megabits a second
    up: float = math.inf
    dropout: float = 0.0
    absences: tuple[tuple[float, float], ...] | None = None  # if a trace gives them
    share: int = 0

    def attempt(self, task: Task, site: str, rows: int, job: Job) -> "Attempt":
        speed = self.seconds_per_row
        if job.speed_change and (period := max(0, task.round - 1) // job.speed_change):
            speed = _speeds(job.speeds)(Lot(job, self.share, site, period))
        if task.kind == "probe":
            return Attempt(task, speed * FORWARD_SHARE * min(rows, task.rows or rows), None)
        if task.kind == "validate":
            return Attempt(task, speed * FORWARD_SHARE * rows * VALIDATION_SHARE, None)
        rows_in_all = max(1, rows * job.epochs * task.work)
        seconds = speed * rows_in_all * _cost(job.local)
        draw = derive_seed(job.seed, "dropout", site, task.turn) / 2**63 if self.dropout else 1
        lasts = draw / self.dropout if draw < self.dropout else 1.0
        in_time = task.seconds / seconds if task.seconds is not None and seconds else 1.0
        done = min(1, max(min(lasts if job.partial_work else 1, in_time), FEWEST_ROWS / rows_in_all))
        task = task if done == 1 else task.model_copy(update={"work": task.work * done})
        return Attempt(task, seconds * done, lasts if lasts < 1 and not job.partial_work else None)


@cache
def _speeds(spec: str | None) -> Callable[[Lot], float]:
    return SPEEDS.build(spec or DEFAULT_SPEEDS)


@cache
def _cost(local: str) -> float:
    return 1 if names_a_file(local) else LOCAL_RULES.build(local).cost  # a site never opens the server's file


class Attempt(NamedTuple):
    """What a device makes of a task."""

    task: Task  # cut down to what it will get done
    seconds: float
    drops_at: float | None  # how far through it gives up, if it does


class Devices:
    """Each is drawn when it is first wanted, so an idle client costs nothing."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._speed = _speeds(job.speeds)
        self._bandwidth = BANDWIDTHS.build(job.bandwidth) if job.bandwidth else None
        self._availability = AVAILABILITIES.build(job.availability) if job.availability else None
        self._trace = read_trace(job.trace) if job.trace else [{}]
        count = math.ceil(job.volunteers * job.clients - 1e-9)
        self._volunteers = set(
            generator(job.seed, "volunteers").choice(job.clients, count, replace=False).tolist()
        )
        is_absent = self._availability or any("absences" in row for row in self._trace)
        self.are_ever_absent = bool(is_absent) and job.method != POOLED  # pooled rows are on no device

    def __getitem__(self, share: int) -> Device:
        job = self._job
        link = (
            self._bandwidth(generator(job.seed, "bandwidth", share)) if self._bandwidth else (math.inf,) * 2
        )
        drawn = Device(self._speed(Lot(job, share, share)), link[0], link[1], job.dropout, share=share)
        return drawn._replace(
            **{k: v for k, v in self._trace[share % len(self._trace)].items() if k != "resources"}
        )

    def offer(self, share: int) -> Offer:
        """Speed and bandwidth are not declared: as over sockets, the server has to measure them."""
        row = self._trace[share % len(self._trace)]
        return Offer(resources=row.get("resources", {}), shares_rows=share in self._volunteers)

    def absences(self, share: int) -> Absences:
        if (given := self._trace[share % len(self._trace)].get("absences")) is not None:
            absences: Absences = iter(given)
            return absences
        if self._availability:
            return self._availability(generator(self._job.seed, "availability", share))
        return iter(())
