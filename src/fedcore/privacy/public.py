"""An encoding that owes nothing to the sites' rows."""

import numpy as np

from fedcore.data import Holding
from fedcore.data.dataset import dataset_of
from fedcore.data.population import SharedSet
from fedcore.defaults import split_data
from fedcore.errors import Refused
from fedcore.job import EXTERNAL, Job
from fedcore.preparation import Preparation
from fedcore.preparing.alone import prepare_alone
from fedcore.preparing.moments import FEWEST_VALUES
from fedcore.tables import Reading

FEW_ROWS = 50


def known_preparation(job: Job) -> Preparation | None:
    """None if the sites must be asked, or bring their own loop."""
    if job.model == EXTERNAL:
        return None
    dataset = dataset_of(job.data)
    if dataset.preparation or not job.public:
        return dataset.preparation or (dataset.public if job.dp else None)
    try:
        return _from_rows(job)
    except Refused as error:
        raise Refused(f"--public {job.public}: {error}") from None


def _from_rows(job: Job) -> Preparation:
    plain = job.model_copy(update={"site_column": None, "partition": None})
    samples = SharedSet(plain, Reading(), f"{split_data(job.data)[0]}:{job.public}").whole(plain)
    if job.site_column and job.site_column in samples.table:
        plain = plain.model_copy(update={"drop": (*job.drop, job.site_column)})
    # In a few made-up rows every value is meant, so none may pass for rare.
    samples = samples.take(np.tile(np.arange(len(samples)), FEWEST_VALUES if len(samples) <= FEW_ROWS else 1))
    rows = np.arange(len(samples))
    found = prepare_alone(Holding(samples, rows, rows[:0], rows[:0]), plain)
    return found.model_copy(
        update={"rows": 0, "target": found.target.model_copy(update={"benign_kept": 1.0})}
    )
