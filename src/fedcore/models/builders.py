import inspect
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fedcore.errors import Refused
from fedcore.pieces import Blame, Slot
from fedcore.preparation import Preparation
from fedcore.randomness import TORCH_GENERATOR, derive_seed
from fedcore.text import summarise

Shape = tuple[int, ...]

MODELS: Slot[Callable[..., nn.Module]] = Slot("model", inputs=3)


def build_model(spec: str, preparation: Preparation, seed: int) -> nn.Module:
    """Call the builder with as many of (features, outputs, shape) as it takes, and try the model out."""
    builder, shape = MODELS.build(spec), preparation.shape
    parameters = inspect.signature(builder).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    if len(required) == 1:
        raise Refused(
            f"--model {spec} must take no arguments, (features, outputs) or (features, outputs, shape)."
        )
    with TORCH_GENERATOR, Blame("model", spec, Refused):
        torch.manual_seed(derive_seed(seed, "model"))
        model = builder(*(math.prod(shape), preparation.outputs, shape)[: len(required)])
    if not isinstance(model, nn.Module):
        raise Refused(f"--model {spec} must return a torch.nn.Module, not {type(model).__name__}.")
    _try_out(model, spec, preparation)
    return model


def blank_inputs(model: nn.Module, preparation: Preparation) -> list[Tensor]:
    """The arguments for two rows of zeros."""
    like = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))
    blank, pair = torch.zeros(2, *preparation.shape).to(like), torch.arange(2, device=like.device)
    return [blank, pair.repeat(2, 1), pair][: {"nodes": 2, "graphs": 3}.get(preparation.inputs.kind, 1)]


def _try_out(model: nn.Module, spec: str, preparation: Preparation) -> None:
    """Fail now, and not at every site. This also gives lazy layers their shapes."""
    takes, others = f"[batch, {', '.join(map(str, preparation.shape))}] inputs", "mlp"
    if len(blank := blank_inputs(model, preparation)) > 1:
        takes, others = f"({', '.join(['x', 'edge_index', 'batch'][: len(blank)])})", "gcn"
    contract = f"--model {spec} must map {takes} to [batch, {preparation.outputs}] scores"
    try:
        with torch.no_grad():
            scores = model.eval()(*blank)
    except Exception as error:
        if spec.partition(":")[0] in MODELS.pieces:
            raise Refused(f"--model {spec} cannot take this data. Try --model {others}.") from error
        raise Refused(f"{contract}, but raised {summarise(error)}") from error
    if not isinstance(scores, Tensor) or scores.shape != (2, preparation.outputs):
        found = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
        raise Refused(f"{contract}, but gave {found} for a batch of 2.")
