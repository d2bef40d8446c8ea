"""The server's half: from the sites' means to importance over all rows, by class and by site."""

from typing import Any

import numpy as np

from fedcore.errors import BadUpdate
from fedcore.explain.games import map_side, players_of
from fedcore.explain.sums import MOST_ROWS
from fedcore.layout import Tensors
from fedcore.preparation import Preparation

FORMAT = 1
UNITS = {"classification": "log-odds", "survival": "log hazard"}


class Pool:
    """A site counts by its training rows, however few of them it explained."""

    def __init__(self, preparation: Preparation) -> None:
        self._preparation, self._names = preparation, list(players_of(preparation))
        self._weights = np.zeros(preparation.outputs + 1)
        self._totals = np.zeros((2, len(self._weights), len(self._names)))  # magnitudes and trends
        self._sites: dict[str, tuple[int, Any]] = {}
        self._agreement = np.zeros(3)

    def add(self, site: str, examples: int, sums: Tensors) -> None:
        rows, magnitudes, trends, agreed = (
            sums[name].double().numpy() for name in ("rows", "magnitudes", "trends", "agreement")
        )
        counts = np.append(rows, agreed[0])
        is_sound = ((counts >= 0) & (counts <= MOST_ROWS)).all() and (np.abs(agreed[1:]) <= 1.001).all()
        if not (is_sound and (np.abs(trends) <= 1.001 * magnitudes).all() and np.isfinite(magnitudes).all()):
            raise BadUpdate("its explanation is impossible")
        if rows.any() and examples > 0:
            shares = rows / rows.sum()
            self._weights += examples * shares
            self._totals += examples * shares[:, None] * np.array([magnitudes, trends])
            self._sites[site] = examples, shares @ magnitudes
            self._agreement += agreed[0] * np.array([1, *agreed[1:]])

    def result(self) -> dict[str, Any] | None:
        """explanation.json, which docs/explanations.md describes. None if no site had enough rows."""
        if not self._sites:
            return None
        target, importance = self._preparation.target, self._totals[0].sum(axis=0) / self._weights.sum()
        known = [(n, name) for n, name in enumerate(target.classes or [target.name]) if self._weights[n]]
        magnitudes, trends = (
            {name: _plain(t[n] / self._weights[n]) for n, name in known} for t in self._totals
        )
        rows, spearman, top_shared = self._agreement.tolist()
        return {
            "format": FORMAT,
            "kind": self._preparation.inputs.kind,
            "unit": UNITS.get(target.task, target.name),
            "subject": "the hazard" if target.event else target.name,
            "outputs": self._preparation.outputs,
            "side": map_side(self._preparation),
            "features": self._names,
            "importance": _plain(importance),
            "per_class": magnitudes,
            "trends": trends,
            "per_site": {site: _plain(own) for site, (_, own) in self._sites.items()},
            "disagreement": {site: _distance(own, importance) for site, (_, own) in self._sites.items()},
            "lime": {"rows": int(rows), "spearman": spearman / rows, "top_shared": top_shared / rows}
            if rows
            else None,
        }


def _distance(own: Any, overall: Any) -> float:
    """The share of a site's importance that lies on other features than everyone's does."""
    return float(np.abs(own / (own.sum() or 1) - overall / (overall.sum() or 1)).sum() / 2)


def _plain(values: Any) -> list[float]:
    return [float(f"{value:.6g}") for value in values.tolist()]
