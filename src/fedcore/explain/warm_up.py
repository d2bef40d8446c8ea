"""Importing this loads the explainers, which takes seconds in each process."""

import lime.lime_tabular  # noqa: F401
import shap  # noqa: F401
