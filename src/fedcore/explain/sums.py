"""A site's half of a federated explanation. Everything that leaves a site about it is made here."""

import torch
from torch import Tensor, nn

from fedcore.data import Rows
from fedcore.explain.games import Game, game_of, players_of
from fedcore.explain.shapley import Attributions, attribute
from fedcore.explain.surrogate import Surrogate, agreement
from fedcore.layout import DTYPES
from fedcore.preparation import Preparation
from fedcore.preparing.moments import COMMON, FEWEST_VALUES, STANDS_OUT
from fedcore.wire.frames import Specs, TensorSpec

ROWS_IN_ALL = 2000  # shared out among the sites
FEWEST_ROWS, MOST_ROWS = 100, 1000  # for one site, if it has as many
LIME_SAMPLES = 1000


def explanation_specs(preparation: Preparation) -> Specs:
    """A group for each class, and one for the rows whose predicted class is rare at the site."""
    groups, players = preparation.outputs + 1, len(players_of(preparation))
    return {
        "rows": TensorSpec("int64", (groups,)),
        "magnitudes": TensorSpec("float32", (groups, players)),
        "trends": TensorSpec("float32", (groups, players)),
        "agreement": TensorSpec("float32", (3,)),
    }


def explanation_sums(
    model: nn.Module, rows: Rows, preparation: Preparation, sites: int, seed: int
) -> dict[str, Tensor]:
    if len(rows) < FEWEST_VALUES:
        return _nothing(preparation)
    game = game_of(model, rows, preparation)
    count = min(max(ROWS_IN_ALL // sites, FEWEST_ROWS), MOST_ROWS, game.most_rows)
    batch = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))[:count]
    found = attribute(game, batch, effort=1)
    sums = group_means(game, batch, found, private=True)
    if Surrogate.suits(game):
        some = slice(FEWEST_VALUES)
        fits = Surrogate(game).fits(batch[some], found.predicted[some], LIME_SAMPLES)
        sums["agreement"] = torch.tensor([len(fits), *agreement(found.values[some], fits)])
    return sums


def group_means(game: Game, batch: Tensor, found: Attributions, *, private: bool) -> dict[str, Tensor]:
    """`private` means are over ten rows or more. Groups hold the same rows or different ones altogether,
    so no difference between two shows fewer."""
    sums, signs, fewest = _nothing(game.preparation), game.signs(batch), FEWEST_VALUES if private else 1
    for group, (members, values) in _groups(found, game.preparation.outputs, fewest).items():
        if len(values) >= fewest:
            values = _blunted(values) if private else values
            sums["rows"][group] = len(values)
            sums["magnitudes"][group] = values.abs().mean(dim=0)
            sums["trends"][group] = (values * signs[members]).mean(dim=0)
    return sums


def _nothing(preparation: Preparation) -> dict[str, Tensor]:
    specs = explanation_specs(preparation)
    return {name: torch.zeros(spec.shape, dtype=DTYPES[spec.dtype]) for name, spec in specs.items()}


def _groups(found: Attributions, classes: int, fewest: int) -> dict[int, tuple[Tensor, Tensor]]:
    """Each group's rows, and their attributions."""
    if found.by_class is not None:
        return {label: (found.predicted >= 0, found.by_class[:, label]) for label in range(classes)}
    is_common = torch.bincount(found.predicted)[found.predicted] >= fewest
    groups = torch.where(is_common, found.predicted, classes)
    return {group: (groups == group, found.values[groups == group]) for group in groups.unique().tolist()}


def _blunted(values: Tensor) -> Tensor:
    """Up to four values far beyond the rest would show through a mean, so they count as the fifth largest."""
    fifth = values.abs().topk(COMMON, dim=0).values[-1]
    return torch.where(values.abs() > STANDS_OUT * fifth, values.sign() * fifth, values)
