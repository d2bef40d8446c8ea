"""Each site's latest vector, and their weighted sum. A swap costs the same however many there are."""

import math
from collections.abc import Container

import torch
from torch import Tensor

from fedcore.aggregation.base import Overview
from fedcore.aggregation.mean import Deferring
from fedcore.errors import Refused
from fedcore.pieces import Stateful
from fedcore.text import size

MOST_BYTES = 16 * 2**30
NOTHING = 1e-6  # a total weight that is only what rounding has left


def require_room(overview: Overview, copies: int = 1) -> None:
    if (needed := copies * overview.job.clients * overview.weights.nbytes) > MOST_BYTES:
        raise Refused(
            f"This method keeps a copy of the model for every site: {size(needed)}, where the limit is "
            f"{size(MOST_BYTES)}. Use fewer sites, or leave the method out."
        )


class Cache(Stateful):
    """A weight is one number, or a tensor that broadcasts to the vector."""

    @property
    def sites(self) -> list[str]:
        return [name.removeprefix("vector/") for name in self.state if name.startswith("vector/")]

    @property
    def sum(self) -> Tensor:
        return self.state.get("sum", torch.zeros((), dtype=torch.float64))

    @property
    def total(self) -> Tensor:
        return self.state.get("total", torch.zeros((), dtype=torch.float64))

    def get(self, site: str) -> Tensor | None:
        return self.state.get(f"vector/{site}")

    def weight(self, site: str) -> Tensor:
        faded = self.recall("faded", 0) - self.recall(f"faded/{site}", 0)
        return self.state[f"weight/{site}"].double() * math.exp(faded)

    def put(self, site: str, vector: Tensor, weight: Tensor | float, only: Tensor | None = None) -> None:
        """The vector becomes the cache's. Outside the mask `only`, the site's entries stay as they were."""
        weight, old = torch.as_tensor(weight, dtype=torch.float32), self.get(site)
        if only is not None:
            weight = torch.where(only, weight, 0 if old is None else self.weight(site).float())
            vector = vector if old is None else torch.where(only, vector, old)
        self.drop(site)
        self.state |= {f"vector/{site}": vector, f"weight/{site}": weight}
        self.remember(**{f"faded/{site}": self.recall("faded", 0)})
        self._count(site, 1)

    def drop(self, site: str) -> None:
        if self.get(site) is not None:
            self._count(site, -1)
            for kind in ("vector", "weight", "faded"):
                del self.state[f"{kind}/{site}"]

    def keep_only(self, sites: Container[str]) -> None:
        for site in self.sites:
            if site not in sites:
                self.drop(site)

    def fade(self, factor: float) -> None:
        """Multiply every weight."""
        self.state |= {"sum": self.sum * factor, "total": self.total * factor}
        self.remember(faded=self.recall("faded", 0) + math.log(factor))

    def mean(self, otherwise: Tensor, weight: float = 0) -> Tensor:
        """`otherwise` counts with `weight`, and stands in wherever nothing has any."""
        total = self.total + weight
        mean = torch.add(self.sum, otherwise.double(), alpha=weight).div_(total).to(otherwise.dtype)
        return torch.where(total > NOTHING, mean, otherwise)

    def _count(self, site: str, sign: int) -> None:
        weight, vector = self.weight(site) * sign, self.state[f"vector/{site}"]
        self.state |= {"sum": vector.double().mul(weight).add_(self.sum), "total": self.total + weight}


class Caching(Deferring):
    """A rule with a cache. Buffers, such as BatchNorm's, are the mean of the present updates' alone."""

    keeps_sites = True

    def __init__(self) -> None:
        self.cache = Cache()

    @property
    def parts(self) -> dict[str, Stateful]:
        return {"aggregator": self, "cache": self.cache}

    def attach(self, overview: Overview) -> None:
        super().attach(overview)
        require_room(overview)


class Averaging(Caching):
    """Over the models of all sites. One that has not answered yet counts with the initial model."""

    def attach(self, overview: Overview) -> None:
        super().attach(overview)
        self.state.setdefault("initial", overview.weights.clone())

    def towards_mean(self, initial_discount: float = 1) -> Tensor:
        rows = self.overview.rows
        self.cache.keep_only(rows)
        unheard = sum(rows[site] for site in rows.keys() - self.cache.sites)
        if not unheard * initial_discount > NOTHING:
            return self.cache.mean(self.overview.weights) - self.overview.weights
        return self.cache.mean(self.state["initial"], unheard * initial_discount) - self.overview.weights
