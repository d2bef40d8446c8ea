import math
from typing import NamedTuple

from fedcore.job import Job
from fedcore.messages import Task

SMALLEST_BATCH = 16
MOST_STEPS = 48  # in an epoch, if the job sets no batch size; it is then a power of two


def learning_rate(job: Job, round_number: int, rate: float) -> float:
    """`rate` is the server's factor."""
    done = min(max(round_number - 1, 0) / job.rounds, 1)
    return rate * job.lr * (1 - job.lr_decay * (1 - math.cos(math.pi * done)) / 2)


def decay_between(job: Job, then: int, now: int) -> float:
    """The learning rate of one round over that of an earlier one."""
    return learning_rate(job, now, 1) / (learning_rate(job, then, 1) or math.inf)


def batch_size(job: Job, rows: int) -> int:
    return job.batch_size or max(SMALLEST_BATCH, 1 << (rows // MOST_STEPS).bit_length())


class Recipe(NamedTuple):
    """One task's local training, with everything that depends on the site or the round worked out."""

    optimizer: str
    lr: float
    weight_decay: float
    epochs: float
    batch_size: int

    @classmethod
    def of(cls, job: Job, task: Task, own_rows: int, all_rows: int) -> "Recipe":
        return cls(
            optimizer=job.optimizer,
            lr=learning_rate(job, task.round, task.rate),
            weight_decay=job.penalty / max(all_rows, 1),
            epochs=job.epochs * task.work,
            batch_size=batch_size(job, own_rows),
        )


class Effort(NamedTuple):
    """What came of a recipe."""

    rows: int  # counted once for each time that they were trained on
    loss: float  # their mean
    loss_rms: float  # the root of the mean square of single rows' losses
    first_loss: float  # of the first batch, so before any step
    peak_loss: float  # of the worst batch; a short one counts in proportion to its rows
