import torch
from torch import Tensor, nn

from fedcore.data import Rows


def outputs_for(model: nn.Module, rows: Rows, width: int) -> Tensor:
    """The model's outputs for every row, on the CPU."""
    model.eval()
    with torch.no_grad():
        batches = torch.arange(len(rows)).split(rows.at_once) if len(rows) else ()
        return torch.cat([torch.empty(0, width), *(rows.outputs(model, b).float().cpu() for b in batches)])
