"""Building a model, and moving its weights to and from flat segments."""

from fedcore.models import dense as dense
from fedcore.models import graph as graph
from fedcore.models.binding import Binding
from fedcore.models.builders import MODELS, build_model

__all__ = ["MODELS", "Binding", "build_model"]
