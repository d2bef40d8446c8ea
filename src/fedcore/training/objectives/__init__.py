"""What a model is trained for: the loss, the scores and the predictions of each task."""

from fedcore.preparation import Target
from fedcore.training.objectives.classification import Classification
from fedcore.training.objectives.objective import SCORES, Objective, RowByRow, Scores
from fedcore.training.objectives.regression import Regression
from fedcore.training.objectives.survival import Survival

__all__ = ["SCORES", "Objective", "RowByRow", "Scores", "objective_for"]

OBJECTIVES: dict[str, type[Objective]] = {
    "classification": Classification,
    "regression": Regression,
    "survival": Survival,
}


def objective_for(target: Target) -> Objective:
    return OBJECTIVES[target.task](target)
