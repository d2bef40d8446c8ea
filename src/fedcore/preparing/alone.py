"""All three steps of preparation, for rows that are in one place."""

from fedcore.data import Holding
from fedcore.job import Job
from fedcore.preparation import Preparation
from fedcore.preparing.columns import draft_from
from fedcore.preparing.findings import Inspector
from fedcore.preparing.levels import with_levels
from fedcore.preparing.scaling import with_sums


def prepare_alone(holding: Holding, job: Job) -> Preparation:
    inspector = Inspector(holding, job)
    draft = draft_from({"": inspector.outline()}, job, [])
    draft = with_levels({"": inspector.levels(draft)}, draft, job, [])
    return with_sums({"": inspector.sums(draft)}, draft, job, [])
