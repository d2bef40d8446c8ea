"""A model and some rows, as a game whose players are the original features.

Each player has a gate. At 1 the model sees the row's own value, and at 0 the typical one. A category's
one-hot inputs share one gate, so they are one player.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor, nn

from fedcore.data import Rows
from fedcore.data.dataset import dataset_of
from fedcore.data.rows import GraphRows
from fedcore.explain.typical import background, typical_row
from fedcore.preparation import Preparation
from fedcore.training.objectives import objective_for

MOST_CELLS = 32  # along an image's side; a larger one is explained in squares of several pixels
MOST_COALITION_PLAYERS = 128  # beyond this, trying out coalitions costs too much, and gradients take over


def map_side(preparation: Preparation) -> int:
    """The cells along each side of an attribution map, or 0 if the inputs are no images."""
    side = preparation.shape[-1]
    return math.ceil(side / math.ceil(side / MOST_CELLS)) if preparation.inputs.kind == "images" else 0


def players_of(preparation: Preparation) -> dict[str, int]:
    """Each one's name, and how many inputs it has."""
    if side := map_side(preparation):
        return {f"cell {y + 1},{x + 1}": 1 for y in range(side) for x in range(side)}
    named = {feature.name: feature.width for feature in preparation.features}
    named = named or dict(dataset_of(preparation.format + ":").node_features)
    return named or {f"feature {number + 1}": 1 for number in range(preparation.shape[0])}


class Game(ABC):
    most_rows = 10**9  # that a site can afford to explain

    def __init__(self, model: nn.Module, rows: Rows, preparation: Preparation) -> None:
        self.model, self.rows, self.preparation = model.eval(), rows, preparation
        self.objective, self.device = objective_for(preparation.target), rows.inputs.device
        players = players_of(preparation)
        self.names = list(players)
        self.owners = torch.repeat_interleave(torch.tensor(list(players.values()))).to(self.device)
        self.has_few_players = len(players) <= MOST_COALITION_PLAYERS and not map_side(preparation)

    @abstractmethod
    def outputs(self, batch: Tensor, gates: Tensor) -> Tensor:
        """[setting, row, output], for gates of [setting, row, player]. One row of gates may serve all."""

    def scores(self, batch: Tensor, gates: Tensor) -> Tensor:
        return self.objective.explained(self.outputs(batch, gates).float())

    def at_once(self, batch: Tensor) -> int:
        """How many settings of the gates to try in one call."""
        return max(1, self.rows.at_once // len(batch))

    def signs(self, batch: Tensor) -> Tensor:
        """What turns an attribution into a trend: for a number, whether it lies above the typical one."""
        return torch.ones(len(batch), len(self.names))


class TableGame(Game):
    def __init__(self, model: nn.Module, rows: Rows, preparation: Preparation) -> None:
        super().__init__(model, rows, preparation)
        self._typical, self._background = typical_row(rows, preparation), background(rows, preparation)

    def outputs(self, batch: Tensor, gates: Tensor) -> Tensor:
        own, others = self.rows.features(batch), self._background[:, None, None]
        inputs = torch.lerp(others, own, gates[..., self.owners].to(own.dtype))
        outputs: Tensor = self.model(inputs.flatten(0, 2))
        return outputs.reshape(*inputs.shape[:3], -1).mean(dim=0)

    def at_once(self, batch: Tensor) -> int:
        return max(1, super().at_once(batch) // (2 * len(self._background)))  # so that it stays in the cache

    def signs(self, batch: Tensor) -> Tensor:
        firsts = torch.searchsorted(self.owners, torch.arange(len(self.names), device=self.device))
        is_number = torch.tensor([f.kind != "category" for f in self.preparation.features] or [True])
        return (self.rows.features(batch) - self._typical)[:, firsts].sign().float().cpu() * is_number


class ImageGame(Game):
    """The typical image has the mean colour everywhere, which is 0 once it is normalised."""

    def outputs(self, batch: Tensor, gates: Tensor) -> Tensor:
        images, side = self.rows.features(batch), map_side(self.preparation)
        cells = gates.unflatten(2, (side, side)).to(images.dtype)
        inputs = nn.functional.interpolate(cells, images.shape[2:])[:, :, None] * images
        outputs: Tensor = self.model(inputs.flatten(0, 1))
        return outputs.reshape(*inputs.shape[:2], -1)


class NodeGame(Game):
    """A gate acts on that feature in every node, so a neighbour's features count too."""

    most_rows = 30

    def __init__(self, model: nn.Module, rows: Rows, preparation: Preparation) -> None:
        super().__init__(model, rows, preparation)
        self._typical = typical_row(rows, preparation)

    def at_once(self, batch: Tensor) -> int:
        return 1

    def outputs(self, batch: Tensor, gates: Tensor) -> Tensor:
        return torch.stack([self._under(batch, setting[:, self.owners]) for setting in gates])

    def _under(self, batch: Tensor, gates: Tensor) -> Tensor:
        pairs = zip(batch.split(1) if len(gates) > 1 else [batch], gates, strict=True)
        return torch.cat([self._gated(own).outputs(self.model, rows) for rows, own in pairs])

    def _gated(self, gates: Tensor) -> Rows:
        nodes = self.rows.inputs
        return replace(self.rows, inputs=torch.lerp(self._typical, nodes, gates.to(nodes.dtype)))


class GraphGame(NodeGame):
    most_rows = 200

    def _under(self, batch: Tensor, gates: Tensor) -> Tensor:
        assert isinstance(self.rows, GraphRows)
        nodes, edges, graphs = self.rows.joined(batch)
        gates = (gates[graphs] if len(gates) > 1 else gates).to(nodes.dtype)
        outputs: Tensor = self.model(torch.lerp(self._typical, nodes, gates), edges, graphs)
        return outputs


GAMES: dict[str, type[Game]] = {
    "table": TableGame,
    "vectors": TableGame,
    "images": ImageGame,
    "nodes": NodeGame,
    "graphs": GraphGame,
}


def game_of(model: nn.Module, rows: Rows, preparation: Preparation) -> Game:
    return GAMES[preparation.inputs.kind](model, rows, preparation)
