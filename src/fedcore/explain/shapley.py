"""SHAP values: from coalitions for few players, and expected gradients for many."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedcore.explain.games import Game
from fedcore.models.activity import note_step
from fedcore.randomness import TORCH_GENERATOR

ROWS_AT_ONCE = 64
GRADIENT_STEPS = 12
ORDERS = 2  # in which the players join, each forwards and backwards
FEWEST_COALITIONS, MOST_COALITIONS = 180, 1024
MOST_KERNEL_PLAYERS = 10


class Attributions(NamedTuple):
    values: Tensor  # [row, player], towards each row's predicted class
    predicted: Tensor  # that class; 0 where the model predicts a quantity
    by_class: Tensor | None  # [row, class, player], if there are few players
    base: Tensor  # the score of the typical row, to which a row's values add up to give its own


def attribute(game: Game, batch: Tensor, effort: int) -> Attributions:
    """An `effort` of 1 is enough for means over rows, in which errors cancel."""
    parts = [_attribute(game, some, effort) for some in batch.split(min(ROWS_AT_ONCE, game.rows.at_once))]
    values, predicted, by_class, base = zip(*parts, strict=True)
    every_class = torch.cat(by_class) if game.has_few_players else None
    return Attributions(torch.cat(values), torch.cat(predicted), every_class, torch.cat(base))


def _attribute(game: Game, batch: Tensor, effort: int) -> Attributions:
    closed = torch.zeros(1, 1, len(game.names), device=game.device)
    with torch.no_grad():
        outputs, base = game.outputs(batch, closed + 1)[0].float().cpu(), game.scores(batch, closed)[0].cpu()
    places = torch.arange(len(batch))
    predicted = game.objective.predictions(outputs) if game.preparation.target.classes else places * 0
    by_class = _by_coalitions(game, batch, effort) if game.has_few_players else None
    values = (
        _by_gradients(game, batch, predicted, effort) if by_class is None else by_class[places, predicted]
    )
    return Attributions(values, predicted, by_class, base[places, predicted])


@torch.no_grad()
def _by_coalitions(game: Game, batch: Tensor, effort: int) -> Tensor:
    players = len(game.names)
    count = max(ORDERS * (2 * players + 1), FEWEST_COALITIONS) * effort
    seed = int(batch[0]) if effort == 1 else 0  # in a mean over rows, errors cancel only if the orders differ
    coalitions, weights = estimator(players, min(count, MOST_COALITIONS), seed)
    scores = []
    for some in coalitions.to(game.device).split(game.at_once(batch)):
        scores.append(game.scores(batch, some[:, None]).cpu())
        note_step()
    return torch.einsum("ps,src->rcp", weights, torch.cat(scores).double()).float()


def estimator(players: int, count: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """The coalitions to try, and each one's weight in each player's value. One product then serves all rows.

    Kernel SHAP is best where it can try much of them. Beyond that, its regression smears strong players'
    interactions over the weak ones, which permutations do not.
    """
    is_few = players <= MOST_KERNEL_PLAYERS
    coalitions, weights = _kernel(players, count) if is_few else _permutations(players, count, seed)
    return torch.tensor(coalitions).float(), torch.tensor(weights)


@cache
def _kernel(players: int, count: int) -> tuple[Any, Any]:
    """shap's result is linear in the scores, so it explains a function that tells which coalition it got."""
    import shap

    asked: list[Any] = []
    units = np.eye(count + 2)

    def which(coalitions: Any) -> Any:
        asked.extend(np.array(coalitions, float))
        return units[len(asked) - len(coalitions) : len(asked)]

    with _numpy_seeded():
        explainer = shap.KernelExplainer(which, np.zeros((1, players)))
        weights = explainer.shap_values(np.ones(players), nsamples=count, l1_reg=False)
    return np.array(asked), weights[:, : len(asked)]


def _permutations(players: int, count: int, seed: int) -> tuple[Any, Any]:
    """In each order the players join, and then leave. shap's own takes five seconds to compile."""
    random, orders = np.random.default_rng(seed), count // (2 * players + 1)
    places = [random.permutation(players) for _ in range(orders)]
    steps = np.arange(2 * players + 1)[:, None]
    coalitions = np.array([(place < steps) & (steps <= place + players) for place in places], float)
    # A step's change of score counts for the one player who moves, and against if it leaves.
    moves = np.diff(coalitions, axis=1, prepend=0, append=0)
    weights = -np.diff(moves, axis=1) / (2 * orders)
    return coalitions.reshape(-1, players), weights.reshape(-1, players).T


class _Total(nn.Module):
    """The sum of the rows' scores. Each row has its own gates, so one gradient serves them all."""

    def __init__(self, game: Game, batch: Tensor, classes: Tensor) -> None:
        super().__init__()
        self._game, self._batch, self._classes = game, batch, classes

    def forward(self, gates: Tensor) -> Tensor:
        note_step()
        scores = self._game.scores(self._batch, gates)
        return scores[:, torch.arange(len(self._batch)), self._classes].sum(dim=1, keepdim=True)


def _by_gradients(game: Game, batch: Tensor, classes: Tensor, effort: int) -> Tensor:
    import shap

    closed = torch.zeros(1, len(batch), len(game.names), device=game.device)
    with _numpy_seeded(), torch.enable_grad():
        explainer = shap.GradientExplainer(
            _Total(game, batch, classes), closed, batch_size=game.at_once(batch)
        )
        values = explainer.shap_values(closed + 1, nsamples=effort * GRADIENT_STEPS, rseed=int(batch[0]))
    return torch.tensor(values).float().view(closed.shape[1:])


@contextmanager
def _numpy_seeded() -> Iterator[None]:
    """shap draws from NumPy's one generator for the process, which is the caller's."""
    with TORCH_GENERATOR:
        state = np.random.get_state()
        np.random.seed(0)
        try:
            yield
        finally:
            np.random.set_state(state)
