"""Importing this loads the explainers and has shap compile itself, which takes seconds in each process."""

import lime.lime_tabular  # noqa: F401

from fedcore.explain.shapley import MOST_KERNEL_PLAYERS, estimator

estimator(MOST_KERNEL_PLAYERS + 1, 32)
