"""FedAMP: each site gets a mixture of the models that are most like its own."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedcore.aggregation.base import Aggregate
from fedcore.aggregation.blocks import squared_distances
from fedcore.aggregation.rule import AGGREGATORS
from fedcore.aggregation.tailoring import Tailoring
from fedcore.layout import Weights
from fedcore.pieces import Positive, Share


@AGGREGATORS.register("fedamp")
@dataclass(kw_only=True)
class FedAmp(Tailoring):
    """FedAMP: a model for each site, mixed with the others by how close they are (Huang et al. 2021)."""

    needs_cohort, copies = True, 2

    alpha: Share = 1.0  # times the largest step that keeps a site's own weight from being negative
    sigma: Positive = 1.0  # times the median squared distance

    def __post_init__(self) -> None:
        self._mixing: tuple[dict[str, int], Tensor, Tensor] | None = None

    def attention(self, models: Tensor) -> Tensor:
        distances, others = squared_distances(models), ~torch.eye(len(models), dtype=torch.bool)
        sigma = self.sigma * distances[others].median().nan_to_num().clamp(min=1e-30)
        shares = (-distances / sigma).exp() * others * self.alpha / max(1, len(models) - 1)
        return shares + torch.diag(1 - shares.sum(dim=1))

    def model_for(self, site: str) -> Weights | None:
        if f"weights/{site}" not in self.state:
            return None
        if not self._mixing:
            known = self.under("weights")
            models = torch.stack(list(known.values()))
            self._mixing = (
                {name: row for row, name in enumerate(known)},
                self.attention(models).to(models),
                models,
            )
        rows, shares, models = self._mixing
        return self.kept(site)._replace(trainable=shares[rows[site]] @ models)

    def result(self) -> Aggregate:
        for update in self.held:
            self.keep(update.site, update.model, update.statistics)
        self._mixing = None
        return self.towards_sites()
