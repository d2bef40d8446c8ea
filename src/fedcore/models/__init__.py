"""Building a model, and moving its weights to and from flat segments."""

from fedcore.models.binding import Binding
from fedcore.models.builders import MODELS, build_model, inputs_for

__all__ = ["MODELS", "Binding", "build_model", "inputs_for"]
