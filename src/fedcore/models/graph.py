"""Graph networks. They take (x, edge_index) for a graph's nodes, and also `batch` for whole graphs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedcore import extras
from fedcore.models.builders import MODELS, Shape
from fedcore.models.dense import Depth, Width
from fedcore.pieces import Decay


class GraphNet(nn.Module):
    def __init__(self, layers: Sequence[nn.Module], hidden: int, outputs: int, dropout: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(hidden, outputs)

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor | None = None) -> Tensor:
        from torch_geometric.nn import global_add_pool

        for layer in self.layers:
            x = layer(x, edge_index).relu()
        if batch is not None:  # between the sum, which keeps a graph's size, and the mean, which is stable
            x = global_add_pool(x, batch) * torch.bincount(batch).unsqueeze(1).to(x.dtype).rsqrt()
        outputs: Tensor = self.head(self.dropout(x))
        return outputs


@MODELS.register("gcn")
def gcn(
    features: int, outputs: int, shape: Shape, *, hidden: Width = 64, layers: Depth = 2, dropout: Decay = 0.5
) -> nn.Module:
    """Graph convolutions (Kipf and Welling 2017), with a linear head."""
    extras.require("graph")
    from torch_geometric.nn import GCNConv

    widths = [features] + [hidden] * (layers - 1)
    return GraphNet([GCNConv(width, hidden) for width in widths], hidden, outputs, dropout)


@MODELS.register("gin")
def gin(
    features: int, outputs: int, shape: Shape, *, hidden: Width = 64, layers: Depth = 3, dropout: Decay = 0.0
) -> nn.Module:
    """GIN's layers (Xu et al. 2019), with LayerNorm, and a linear head on the last."""
    extras.require("graph")
    from torch_geometric.nn import GINConv

    def layer(width: int) -> nn.Module:
        inner = [nn.Linear(width, hidden), nn.LayerNorm(hidden), nn.ReLU(), nn.Linear(hidden, hidden)]
        convolution: nn.Module = GINConv(nn.Sequential(*inner))
        return convolution

    return GraphNet(
        [layer(width) for width in [features] + [hidden] * (layers - 1)], hidden, outputs, dropout
    )
