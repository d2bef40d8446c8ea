"""A model as a body, which gives an embedding, and a last linear layer."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import nn

from fedcore.errors import Refused
from fedcore.models.builders import blank_inputs
from fedcore.preparation import Preparation


@contextmanager
def showing_embeddings(head: nn.Module) -> Iterator[None]:
    """Meanwhile each row's outputs are followed by its embedding."""
    with head.register_forward_hook(lambda _, inputs, outputs: torch.cat([outputs, inputs[0]], dim=-1)):
        yield


def head_of(model: nn.Module, preparation: Preparation) -> tuple[str, nn.Linear]:
    """The layer whose outputs are the model's, and the prefix of its entries' names."""
    blank = blank_inputs(model.eval(), preparation)
    for name, layer in reversed(list(model.named_modules())):
        if isinstance(layer, nn.Linear) and layer.out_features == preparation.outputs:
            seen: list[torch.Tensor] = []
            with (
                layer.register_forward_hook(lambda *call, seen=seen: seen.append(call[2])),
                suppress(IndexError),
            ):
                if torch.equal(model(*blank), seen.pop()) and not seen:
                    return name + "." * bool(name), layer
    raise Refused("This method needs a model that ends in a Linear layer. Remove whatever follows it.")


def require_body(model: nn.Module, head: nn.Linear, why: str) -> None:
    if not any(_has_weights(m) for m in model.modules() if m is not head):
        raise Refused(f"This model has no hidden layer, {why}.", {"model": "mlp"})


def _has_weights(module: nn.Module) -> bool:
    return any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))
