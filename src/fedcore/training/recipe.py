import math
from typing import NamedTuple

from fedcore.job import Job

SMALLEST_BATCH = 16
MOST_STEPS = 48  # in an epoch, if the job sets no batch size; it is then a power of two


class Recipe(NamedTuple):
    """One task's local training, with everything that depends on the site or the round worked out."""

    optimizer: str
    lr: float
    weight_decay: float
    epochs: int
    batch_size: int

    @classmethod
    def of(cls, job: Job, round_number: int, own_rows: int, all_rows: int) -> "Recipe":
        done = min(max(round_number - 1, 0) / job.rounds, 1)
        return cls(
            optimizer=job.optimizer,
            lr=job.lr * (1 - job.lr_decay * (1 - math.cos(math.pi * done)) / 2),
            weight_decay=job.penalty / max(all_rows, 1),
            epochs=job.epochs,
            batch_size=job.batch_size or max(SMALLEST_BATCH, 1 << (own_rows // MOST_STEPS).bit_length()),
        )
