import torch
from torch import Tensor, nn

from fedcore.data import Rows


def outputs_for(model: nn.Module, rows: Rows, width: int, chosen: Tensor | None = None) -> Tensor:
    """The model's outputs for every row or the chosen, on the CPU."""
    model.eval()
    with torch.no_grad():
        batches = (
            (torch.arange(len(rows)) if chosen is None else chosen).split(rows.at_once) if len(rows) else ()
        )
        return torch.cat([torch.empty(0, width), *(rows.outputs(model, b).float().cpu() for b in batches)])
