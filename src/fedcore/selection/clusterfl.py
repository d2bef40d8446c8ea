"""ClusterFL: a model for each site, tied to those of its cluster by ADMM."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from fedcore.aggregation import Aggregate, Aggregator, Overview
from fedcore.aggregation.groups import CLEAR, by_linkage, clear_groups
from fedcore.aggregation.tailoring import Tailoring
from fedcore.errors import Refused
from fedcore.job import Job
from fedcore.layout import Weights
from fedcore.models import Binding, build_model
from fedcore.pieces import NonNegative, Positive
from fedcore.preparation import Preparation
from fedcore.preparing.public import public_rows
from fedcore.selection.candidates import Candidates
from fedcore.selection.draws import Random
from fedcore.selection.selector import SELECTORS, Selector
from fedcore.selection.site import Site
from fedcore.training.evaluation import outputs_for

TEMPERATURE = 6
PUBLIC_ROWS = 512
WINDOW = 10  # rounds over which a straggler shows
STRAGGLING = 10  # times the others' shares together


@SELECTORS.register("clusterfl")
@dataclass(kw_only=True)
class ClusterFl(Selector):
    """ClusterFL: sites whose models agree on public rows pull each other together (Ouyang et al. 2021)."""

    modes, reads_public, reads_reports = ("sync",), True, True

    alpha: Positive = 1e-3
    beta: NonNegative = 5e-4
    rho: Positive = 2e-3
    every: PositiveInt = 3

    def check(self, job: Job) -> None:
        super().check(job)
        if self.rho <= 2 * self.beta:
            raise Refused(f"--selector {job.selector} needs rho to be over twice beta.")
        if job.local != "anchored":
            raise Refused("--selector clusterfl needs sites that keep their models.", {"local": "anchored"})

    def around(self, rule: Aggregator) -> Aggregator:
        self.require_plain_mean(rule)
        self.rule = _Admm(self)
        return self.rule

    def prepare(self, preparation: Preparation) -> None:
        if not preparation.target.classes:
            raise Refused("--selector clusterfl compares the chances of classes. Try --method clustered.")
        self.model, self.classes = (
            build_model(self.job.model, preparation, self.job.seed),
            preparation.outputs,
        )
        self.public = public_rows(self.job, preparation, PUBLIC_ROWS).for_model(self.model)

    def choose(self, candidates: Candidates, count: int, random: Random) -> Sequence[Site]:
        kept = [site for site in candidates if f"dropped/{site.id}" not in self.state] or list(candidates)
        return [kept[place] for place in random.permutation(len(kept))[:count]]

    def terms(self, site: Site) -> Mapping[str, Any]:
        return {"pull": self.rule.recall(f"pull/{site.id}", 0)}

    def learn(self, sites: Sequence[Site]) -> None:
        """A site is dropped when its loss is nearly all that still moves in its cluster."""
        clusters, changes = self.rule.clusters(), {}
        for site, loss in ((site.id, site.metrics["loss"]) for site in sites if "loss" in site.metrics):
            changes[site] = abs(loss - self.recall(f"loss/{site}", loss))
            self.remember(**{f"loss/{site}": loss})
        for cluster in set(clusters.values()):
            members = [site for site in changes if clusters.get(site) == cluster]
            if len(members) < 2 or not (total := sum(changes[site] for site in members)):
                continue
            for site in members:
                past = self.state.get(f"shares/{site}", torch.empty(0))[1 - WINDOW :]
                shares = self.state[f"shares/{site}"] = torch.cat(
                    [past, torch.tensor([changes[site] / total])]
                )
                if len(shares) == WINDOW and shares.mean() > STRAGGLING * (1 - shares.mean()):
                    self.remember(**{f"dropped/{site}": 1})

    def details(self) -> dict[str, float]:
        return {"dropped": sum(name.startswith("dropped/") for name in self.state)}


def divergences(logits: Tensor) -> Tensor:
    """The mean KL divergence between each two models, from a (models, rows, classes) tensor."""
    logs = (logits.double().nan_to_num() / TEMPERATURE).log_softmax(dim=2).flatten(1)
    cross = logs.exp() @ logs.T
    return (cross.diagonal()[:, None] - cross) / logits.shape[1]


def indicator(divergences: Tensor) -> Tensor:
    """F. With every principal component kept, Q Q^T is the Gram matrix of the centred rows."""
    centred = divergences - divergences.mean(dim=0)
    related = (centred @ centred.T).clamp_(min=0)
    return related / related.sum(dim=0).clamp(min=1e-300)


class _Admm(Tailoring):
    """A site's term, a |v|^2 - <z, v>, is a pull of 2a towards z / 2a. So it is sent that point."""

    needs_cohort, copies = True, 6

    def __init__(self, method: ClusterFl) -> None:
        self._method = method

    def attach(self, overview: Overview) -> None:
        super().attach(overview)
        self._binding = Binding(self._method.model)
        self._binding.load(overview.frozen or overview.layout.narrow(overview.model))

    def model_for(self, site: str) -> Weights | None:
        anchor = self.state.get(f"anchor/{site}")
        return None if anchor is None else self.kept(site)._replace(trainable=anchor)

    def result(self) -> Aggregate:
        for update in self.held:
            self.keep(update.site, update.model, update.statistics)
        if sites := list(self.under("dual")):
            self._step(sites)
        if (self.overview.rounds + 1) % self._method.every == 0:
            self._relate(list(self.under("weights")))
        return self.towards_sites()

    def _step(self, sites: Sequence[str]) -> None:
        method = self._method
        models, duals = (
            torch.stack([self.state[f"{kind}/{s}"] for s in sites]) for kind in ("weights", "dual")
        )
        relation = self.state["relation"].to(models)
        centres = relation.T @ models
        omega = (method.rho * centres - duals) / (method.rho - 2 * method.beta)
        duals += method.rho * (omega - centres)
        pulls = 2 * method.alpha + method.rho * relation.square().sum(dim=1)
        anchors = relation @ (duals + method.rho * omega) / pulls[:, None]
        for site, *own in zip(sites, duals, pulls, anchors, strict=True):
            self.state |= {
                f"{kind}/{site}": t.clone() for kind, t in zip(("dual", "pull", "anchor"), own, strict=True)
            }

    def _relate(self, sites: Sequence[str]) -> None:
        method, logits = self._method, []
        for site in sites:
            self._binding.load(self._binding.layout.narrow(self.kept(site)))
            logits.append(outputs_for(method.model, method.public, method.classes))
            self.state.setdefault(f"dual/{site}", torch.zeros_like(self.overview.weights))
        apart = divergences(torch.stack(logits))
        self.state["relation"] = indicator(apart)
        distances = (apart + apart.T).clamp(min=0).fill_diagonal_(0).numpy()
        groups = clear_groups(distances, by_linkage(distances), CLEAR) if len(sites) > 1 else np.zeros(1)
        self.remember(**{f"group/{site}": group for site, group in zip(sites, groups.tolist(), strict=True)})
