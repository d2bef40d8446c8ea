"""Features that are not a table's columns: vectors, images, the nodes of one graph, and whole graphs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fedcore.data.rows import GraphRows, ImageRows, NodeRows, Rows, spans
from fedcore.errors import BadData
from fedcore.preparation import InputKind, InputSpec
from fedcore.tables.column import Indices


@dataclass(frozen=True)
class Inputs(ABC):
    """Every field is an array, so that any kind can be saved and hashed in the same way."""

    kind: ClassVar[InputKind]
    values: NDArray[Any]

    @property
    def arrays(self) -> dict[str, NDArray[Any]]:
        return vars(self)

    @property
    def spec(self) -> InputSpec:
        return InputSpec(kind=self.kind, shape=self.values.shape[1:])

    def take(self, rows: Indices) -> Self:
        return replace(self, values=self.values[rows])

    def stacked(self, parts: Sequence[Any]) -> Self:
        for part in parts:
            part._insist_on(self.spec)
        return replace(self, values=np.concatenate([part.values for part in parts]))

    @abstractmethod
    def encoded(self, rows: Indices, labels: Tensor, spec: InputSpec) -> Rows: ...

    def _insist_on(self, spec: InputSpec) -> None:
        if self.spec.shape != spec.shape:
            problem = f"has inputs of shape {list(self.spec.shape)}, where {list(spec.shape)} is expected"
            raise BadData(f"The data {problem}.", f"its data {problem}")


@dataclass(frozen=True)
class Vectors(Inputs):
    kind = "vectors"

    def encoded(self, rows: Indices, labels: Tensor, spec: InputSpec) -> Rows:
        self._insist_on(spec)
        return Rows(torch.from_numpy(self.values[rows]), labels)


@dataclass(frozen=True)
class Images(Inputs):
    """Bytes, as [image, channel, y, x]."""

    kind = "images"

    def fitted(self, rows: Indices, spec: InputSpec) -> Tensor:
        """In the federation's size and colours."""
        pixels = torch.from_numpy(self.values[rows])
        if pixels.shape[2:] != spec.shape[1:] and len(rows):
            pixels = functional.interpolate(pixels, spec.shape[1:], mode="bilinear", antialias=True)
        if pixels.shape[1] > spec.shape[0]:
            pixels = pixels.float().mean(dim=1, keepdim=True).round().byte()
        return pixels.expand(-1, spec.shape[0], -1, -1)

    def encoded(self, rows: Indices, labels: Tensor, spec: InputSpec) -> Rows:
        mean, deviation = (torch.tensor(values).view(-1, 1, 1) for values in (spec.mean, spec.deviation))
        return ImageRows(self.fitted(rows, spec), labels, mean, deviation, spec.augment)


@dataclass(frozen=True)
class Nodes(Inputs):
    """Taking some nodes cuts their edges to the rest."""

    kind = "nodes"
    edges: Indices

    def take(self, rows: Indices) -> Self:
        renumbered = np.full(len(self.values), -1)
        renumbered[rows] = np.arange(len(rows))
        edges = renumbered[self.edges]
        return replace(self, values=self.values[rows], edges=edges[:, (edges >= 0).all(axis=0)])

    def stacked(self, parts: Sequence[Any]) -> Self:
        offsets = np.cumsum([0, *(len(part.values) for part in parts)])
        edges = [part.edges + offset for part, offset in zip(parts, offsets, strict=False)]
        return replace(super().stacked(parts), edges=np.concatenate(edges, axis=1))

    def encoded(self, rows: Indices, labels: Tensor, spec: InputSpec) -> Rows:
        self._insist_on(spec)
        return NodeRows(torch.from_numpy(self.values), labels, *map(torch.from_numpy, (self.edges, rows)))


@dataclass(frozen=True)
class Graphs(Inputs):
    """`values` has every graph's nodes, end to end. Each graph's edges count from its own first node."""

    kind = "graphs"
    edges: Indices
    node_counts: Indices
    edge_counts: Indices

    def take(self, rows: Indices) -> Self:
        nodes, edges = (spans(_starts(c), torch.from_numpy(rows))[0].numpy() for c in self._counts)
        return type(self)(self.values[nodes], self.edges[:, edges], *(c[rows] for c in self._counts))

    def stacked(self, parts: Sequence[Any]) -> Self:
        width = max(part.values.shape[1] for part in parts)
        return type(self)(
            np.concatenate([part._padded(width) for part in parts]),
            *(
                np.concatenate([part.arrays[name] for part in parts], axis=-1)
                for name in list(self.arrays)[1:]
            ),
        )

    def encoded(self, rows: Indices, labels: Tensor, spec: InputSpec) -> Rows:
        own = self.take(rows)
        nodes, edges = torch.from_numpy(own._padded(spec.shape[0])), torch.from_numpy(own.edges)
        return GraphRows(nodes, labels, edges, *map(_starts, own._counts))

    @property
    def _counts(self) -> tuple[Indices, Indices]:
        return self.node_counts, self.edge_counts

    def _padded(self, width: int) -> NDArray[Any]:
        """The last features are one-hot, so a site that lacks the highest kinds of node has fewer."""
        return np.pad(self.values[:, :width], ((0, 0), (0, max(0, width - self.values.shape[1]))))


def _starts(counts: Indices) -> Tensor:
    return torch.from_numpy(np.concatenate([[0], np.cumsum(counts)]))


INPUTS: dict[str, type[Inputs]] = {kind.kind: kind for kind in (Vectors, Images, Nodes, Graphs)}
