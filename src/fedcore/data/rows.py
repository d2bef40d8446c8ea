"""Encoded rows, and how a model is called on some of them."""

import math
from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

MOST_DEGREES = 15
MOST_CONTRAST = 0.1
VALUES_AT_ONCE = 2**20


@dataclass(frozen=True)
class Rows:
    inputs: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return self.labels.shape[0]

    @property
    def at_once(self) -> int:
        """How many to evaluate in one call."""
        return max(1, min(8192, VALUES_AT_ONCE // math.prod(self.inputs.shape[1:])))

    def features(self, batch: Tensor, *, training: bool = False) -> Tensor:
        return self.inputs[batch]

    def flat(self) -> Tensor:
        """Every row's features, as a matrix."""
        return self.inputs

    def gather(self, batch: Tensor, inputs: Tensor, labels: Tensor) -> None:
        """Write some rows, flat, at the start of the given storage."""
        batch, count = batch.to(inputs.device), batch.shape[0]
        self._gather_inputs(batch, inputs[:count])
        torch.index_select(self.labels, 0, batch, out=labels[:count])

    def _gather_inputs(self, batch: Tensor, inputs: Tensor) -> None:
        torch.index_select(self.inputs, 0, batch, out=inputs)

    def outputs(self, model: nn.Module, batch: Tensor) -> Tensor:
        outputs: Tensor = model(self.features(batch, training=model.training))
        return outputs

    def for_model(self, model: nn.Module) -> Self:
        """On the model's device, and all but the labels in its dtype."""
        like = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))
        if like.is_cpu and like.dtype == torch.float32:  # as they are made
            return self
        moved = {}
        for field in fields(self):
            if isinstance(tensor := getattr(self, field.name), Tensor):
                cast = tensor.is_floating_point() and field.name != "labels"
                moved[field.name] = tensor.to(like.device, like.dtype if cast else None)
        return replace(self, **moved)


@dataclass(frozen=True)
class ImageRows(Rows):
    """Pixels stay bytes until they are needed."""

    mean: Tensor
    deviation: Tensor
    augment: bool

    @property
    def at_once(self) -> int:
        return max(1, super().at_once // 8)  # a convolution's activations are far larger than its input

    def features(self, batch: Tensor, *, training: bool = False) -> Tensor:
        images = self.inputs[batch].to(self.mean.dtype).div_(255)
        if training and self.augment:
            images = _augmented(images)
        return images.sub_(self.mean).div_(self.deviation)

    def flat(self) -> Tensor:
        return self.features(torch.arange(len(self))).flatten(1)

    def _gather_inputs(self, batch: Tensor, inputs: Tensor) -> None:
        inputs.copy_(self.features(batch).flatten(1))


def _augmented(images: Tensor) -> Tensor:
    """Each image is mirrored or not, turned a little, and given a little more or less contrast."""
    mirror, turn, contrast = torch.rand(3, len(images), device=images.device) * 2 - 1
    angle, sign, zero = turn * math.radians(MOST_DEGREES), mirror.sign(), torch.zeros_like(turn)
    maps = torch.stack([sign * angle.cos(), -angle.sin(), zero, sign * angle.sin(), angle.cos(), zero], dim=1)
    grid = functional.affine_grid(maps.view(-1, 2, 3), list(images.shape), align_corners=False)
    turned = functional.grid_sample(images.float(), grid, padding_mode="reflection", align_corners=False)
    grey = turned.mean(dim=(2, 3), keepdim=True)
    return torch.lerp(grey, turned, 1 + MOST_CONTRAST * contrast.view(-1, 1, 1, 1)).to(images.dtype)


@dataclass(frozen=True)
class NodeRows(Rows):
    """Some nodes of one graph. The model sees all of the graph, but only these nodes' labels."""

    edges: Tensor
    nodes: Tensor

    @property
    def at_once(self) -> int:
        return max(1, len(self))

    def outputs(self, model: nn.Module, batch: Tensor) -> Tensor:
        outputs: Tensor = model(self.inputs, self.edges)[self.nodes[batch]]
        return outputs


@dataclass(frozen=True)
class GraphRows(Rows):
    """Whole graphs, laid end to end. Each graph's edges count from its own first node."""

    edges: Tensor
    node_starts: Tensor
    edge_starts: Tensor

    @property
    def at_once(self) -> int:
        return 256

    def outputs(self, model: nn.Module, batch: Tensor) -> Tensor:
        outputs: Tensor = model(*self.joined(batch))
        return outputs

    def joined(self, batch: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Some graphs as one: its nodes, its edges, and the graph that each node came from."""
        batch = batch.to(self.edges.device)
        nodes, graph_of_node, offsets = spans(self.node_starts, batch)
        edges, graph_of_edge, _ = spans(self.edge_starts, batch)
        return self.inputs[nodes], self.edges[:, edges] + offsets[graph_of_edge], graph_of_node


def spans(starts: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The places that the chosen spans cover, the span of each place, and where each span now begins."""
    lengths = starts[chosen + 1] - starts[chosen]
    owners, offsets = torch.repeat_interleave(lengths), lengths.cumsum(0) - lengths
    return (
        torch.arange(len(owners), device=starts.device) + (starts[chosen] - offsets)[owners],
        owners,
        offsets,
    )
