import inspect
from collections.abc import Callable
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from fedcore.data import Schema
from fedcore.errors import Refused
from fedcore.pieces import Blame, Slot
from fedcore.randomness import derive_seed
from fedcore.text import summarise

MODELS: Slot[Callable[..., nn.Module]] = Slot("model", inputs=2)


@MODELS.register("linear")
def linear(features: int, classes: int) -> nn.Module:
    """Softmax regression."""
    return nn.Linear(features, classes)


@MODELS.register("mlp")
def mlp(features: int, classes: int, *, hidden: Annotated[int, Field(ge=1, le=65_536)] = 128) -> nn.Module:
    """One hidden layer with ReLU."""
    return nn.Sequential(nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, classes))


def build_model(spec: str, schema: Schema, seed: int) -> nn.Module:
    """Call the builder, with (features, classes) if it takes them, and try the model on blank rows."""
    builder = MODELS.build(spec)
    parameters = inspect.signature(builder).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    if len(required) not in (0, 2):
        raise Refused(f"--model {spec} must take no arguments, or two: (features, classes).")
    torch.manual_seed(derive_seed(seed, "model"))
    with Blame("model", spec, Refused):
        model = builder(*schema) if required else builder()
    if not isinstance(model, nn.Module):
        raise Refused(f"--model {spec} must return a torch.nn.Module, not {type(model).__name__}.")
    _try_out(model, spec, schema)
    return model


def inputs_for(model: nn.Module, inputs: Tensor) -> Tensor:
    """The inputs on the model's device and in its dtype."""
    first = next((p for p in model.parameters() if p.is_floating_point()), inputs)
    return inputs.to(first.device, first.dtype)


def _try_out(model: nn.Module, spec: str, schema: Schema) -> None:
    """Fail now, and not at every site. This also gives lazy layers their shapes."""
    contract = (
        f"--model {spec} must map [batch, {schema.features}] inputs to [batch, {schema.classes}] scores"
    )
    try:
        with torch.no_grad():
            scores = model.eval()(inputs_for(model, torch.zeros(2, schema.features)))
    except Exception as error:
        raise Refused(f"{contract}, but raised {summarise(error)}") from error
    if not isinstance(scores, Tensor) or scores.shape != (2, schema.classes):
        found = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
        raise Refused(f"{contract}, but gave {found} for a batch of 2.")
