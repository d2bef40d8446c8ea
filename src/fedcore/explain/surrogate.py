"""LIME, by the lime library, for one row of a table: a linear fit to the model around that row."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedcore.explain.games import Game
from fedcore.explain.typical import typical_sample
from fedcore.models.activity import note_step
from fedcore.preparation import Feature

MOST_PLAYERS = 1000
QUARTILES = (0.25, 0.5, 0.75)
TOP = 5


class Fit(NamedTuple):
    weights: Tensor  # for each player: what it does to the score to be in this row's bin, and not another
    effects: Tensor  # the same against all rows, as SHAP has it: a bin that most rows share explains little
    fidelity: float  # the share of the model's variation around the row that the fit explains


class Agreement(NamedTuple):
    """Of SHAP and LIME, as a mean over rows."""

    spearman: float
    top_shared: float  # how many of the five strongest features the two have in common, as a share


class Surrogate:
    """A number's bins are the quartiles of all sites' rows. A level, a flag's value or a gap is a bin too."""

    def __init__(self, game: Game) -> None:
        self._game = game
        self._features = game.preparation.features or [Feature(name=n, kind="number") for n in game.names]
        self._widths = [feature.width for feature in self._features]
        self._sample = typical_sample(game.rows, game.preparation)
        self._edges = list(map(_edges, self._features, self._sample.split(self._widths, dim=1)))
        self._sample_bins = self._bins(self._sample).numpy()

    @staticmethod
    def suits(game: Game) -> bool:
        return game.preparation.inputs.kind in ("table", "vectors") and len(game.names) <= MOST_PLAYERS

    def _bins(self, inputs: Tensor) -> Tensor:
        parts = zip(self._features, inputs.split(self._widths, dim=1), self._edges, strict=True)
        return torch.stack([_bin(*part) for part in parts], dim=1)

    def bounds(self, row: int) -> list[tuple[float, float]]:
        """Of each of the row's bins, as encoded inputs."""
        bins = self._bins(self._game.rows.inputs[[row]].float().cpu())[0].clamp(min=0).tolist()
        ends = [[-np.inf, *edges.tolist(), np.inf] for edges in self._edges]
        return [(e[b], e[b + 1]) if len(e) > 2 else (e[0], e[1]) for e, b in zip(ends, bins, strict=True)]

    def fits(self, rows: Tensor, classes: Tensor, samples: int) -> list[Fit]:
        from lime.lime_tabular import LimeTabularExplainer

        players = len(self._features)
        explainer = LimeTabularExplainer(
            self._sample_bins,
            mode="regression",
            categorical_features=range(players),
            discretize_continuous=False,
            feature_selection="none",
            random_state=0,
        )
        inputs, fits = self._game.rows.inputs[rows].float().cpu(), []
        for own, bins, label in zip(inputs, self._bins(inputs).numpy(), classes.tolist(), strict=True):
            found = explainer.explain_instance(
                bins.astype(float),
                lambda drawn, own=own, bins=bins, label=label: self._scores(drawn, own, bins)[
                    :, label
                ].numpy(),
                num_features=players,
                num_samples=samples,
            )
            weights = torch.tensor([weight for _, weight in sorted(found.local_exp[1])])
            fits.append(
                Fit(weights, weights * torch.tensor((self._sample_bins != bins).mean(axis=0)), found.score)
            )
            note_step()
        return fits

    @torch.no_grad()
    def _scores(self, drawn: Any, own: Tensor, bins: Any) -> Tensor:
        """In the row's own bin a feature keeps its value. In another, it takes one from the sample."""
        game, random = self._game, np.random.default_rng(0)
        sources = np.empty(drawn.shape, np.int64)
        for player, (wanted, held) in enumerate(zip(drawn.T, self._sample_bins.T, strict=True)):
            order = np.argsort(held, kind="stable")
            first, last = (np.searchsorted(held[order], wanted, side) for side in ("left", "right"))
            sources[:, player] = order[
                (first + random.random(len(first)) * (last - first)).astype(int) % len(order)
            ]
        owners = game.owners.cpu()
        others = self._sample.gather(0, torch.from_numpy(sources)[:, owners])
        inputs = torch.where(torch.from_numpy(drawn == bins)[:, owners], own, others)
        return game.objective.explained(game.model(inputs.to(game.rows.inputs)).float()).cpu()


def _edges(feature: Feature, sample: Tensor) -> Tensor:
    if feature.kind == "category":
        return torch.empty(0)
    values = sample[sample[:, 1:].sum(dim=1) == 0, 0]
    return (
        torch.zeros(1)
        if feature.is_flag or not len(values)
        else values.quantile(torch.tensor(QUARTILES)).unique()
    )


def _bin(feature: Feature, inputs: Tensor, edges: Tensor) -> Tensor:
    """A gap's is -1."""
    if feature.kind == "category":
        return torch.where(inputs.any(dim=1), inputs.argmax(dim=1), -1)
    return torch.where(inputs[:, 1:].any(dim=1), -1, torch.bucketize(inputs[:, 0].contiguous(), edges))


def agreement(shap_values: Tensor, fits: list[Fit]) -> Agreement:
    from scipy.stats import rankdata

    both = np.array([shap_values.numpy(), [fit.effects.numpy() for fit in fits]])
    ranks = rankdata(both, axis=2) - (both.shape[2] + 1) / 2
    spreads = np.sqrt(np.square(ranks).sum(axis=2).prod(axis=0))
    spearman = np.divide(ranks.prod(axis=0).sum(axis=1), spreads, out=np.ones(len(fits)), where=spreads > 0)
    top = rankdata(-np.abs(both), "ordinal", axis=2) <= TOP
    return Agreement(float(spearman.mean()), float(top.all(axis=0).sum() / top[0].sum()))
