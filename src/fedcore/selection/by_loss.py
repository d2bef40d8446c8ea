"""Selectors that prefer the sites on which the model does worst. They also prefer poisoned and noisy ones."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from fedcore.errors import Refused
from fedcore.job import EXTERNAL, Job
from fedcore.layout import Tensors
from fedcore.messages import Reply
from fedcore.pieces import NonNegative, Share
from fedcore.selection.candidates import COLUMNS, Candidates, Places, filled
from fedcore.selection.draws import Random, by_logarithm, highest, in_proportion, part_of, topped_up
from fedcore.selection.selector import SELECTORS, Question, Selector
from fedcore.selection.site import Site


@SELECTORS.register("active")
@dataclass(kw_only=True)
class Active(Selector):
    """Active FL: by loss, among the top quarter (Goetz et al. 2019). Where few sites hold a rare class."""

    reads_reports = True

    excluded: Share = 0.75
    sharpness: NonNegative = 0.01
    uniform: Share = 0.1

    def choose(self, candidates: Candidates, count: int, random: Random) -> Sequence[Site]:
        values = candidates.column("loss") * np.sqrt(candidates.column("examples"))  # the sum, over the root
        best = highest(values, len(values) - int(self.excluded * len(values)), random)
        best = best[~np.isnan(values[best])]
        drawn = by_logarithm(self.sharpness * values[best], part_of(count, 1 - self.uniform, random), random)
        return candidates.at(topped_up(best[drawn], count, len(candidates), random))


@SELECTORS.register("power-of-choice")
@dataclass(kw_only=True)
class PowerOfChoice(Selector):
    """The highest losses among d drawn by size (Cho et al. 2022). For a fast start, at a worse end."""

    reads_reports = True

    d: PositiveInt | None = None  # by default twice the cohort
    loss: Literal["full", "batch", "last"] | None = None  # by default `full` where sites can be asked
    shrink: bool = False  # d falls to the cohort's size over the run

    def check(self, job: Job) -> None:
        can_ask = job.mode == "sync" and job.model != EXTERNAL
        self.asks = self.loss != "last" and can_ask
        if self.loss in ("full", "batch") and not can_ask:
            raise Refused(
                "Asking for losses needs --mode sync and the built-in loop.",
                {"selector": "power-of-choice:loss=last"},
            )
        if self.d and self.d < job.per_round:
            raise Refused(f"--selector {job.selector} needs a d of at least --per-round {job.per_round}.")
        super().check(job)

    def _draw(self, candidates: Candidates, count: int, random: Random) -> Places:
        times = (self.d or 2 * self.job.per_round) / self.job.per_round
        times -= (times - 1) * self.shrink * (candidates.round - 1) / self.job.rounds
        return in_proportion(candidates.column("examples"), round(times * count), random)

    def questions(self, candidates: Candidates, count: int, random: Random) -> Iterator[Sequence[Question]]:
        if self.asks:
            self._losses: dict[str, float] = {}
            terms = {"rows": self.job.batch_size or 32} if self.loss == "batch" else {}
            yield [
                Question(site, "probe", terms)
                for site in candidates.at(self._draw(candidates, count, random))
            ]

    def heard(self, question: Question, reply: Reply, tensors: Tensors) -> None:
        self._losses[question.site.id] = reply.metrics.get("loss", math.nan)

    def choose(self, candidates: Candidates, count: int, random: Random) -> Sequence[Site]:
        if self.asks and (drawn := candidates.among(self._losses)):
            losses = np.array([self._losses[site.id] for site in drawn])
        else:
            places = self._draw(candidates, count, random)
            drawn, losses = candidates.at(places), filled(candidates.column("loss")[places], np.inf)
        return [drawn[place] for place in highest(losses, count, random)]

    def weight(self, site: Site, examples: int) -> int:
        """Size has counted in the draw."""
        return 1


@SELECTORS.register("ucb")
@dataclass(kw_only=True)
class Ucb(Selector):
    """UCB-CS: discounted loss, plus a bonus for being unknown (Cho et al. 2020). For a fast, free start."""

    reads_reports = True

    gamma: Share = 0.7

    def choose(self, candidates: Candidates, count: int, random: Random) -> Sequence[Site]:
        numbers = candidates.numbers
        losses, times = (self.by_site(name, 0, numbers)[numbers] for name in ("losses", "times"))
        with np.errstate(all="ignore"):
            bonus = self.recall("sigma", 0) * np.sqrt(2 * math.log(max(1, self.recall("rounds", 1))) / times)
            scores = np.where(
                times > 1e-300, candidates.column("examples") * (losses / times + bonus), np.inf
            )
        return candidates.at(highest(scores, count, random))

    def learn(self, sites: Sequence[Site]) -> None:
        numbers = np.array([site.number for site in sites])
        loss, rms = (
            np.nan_to_num([COLUMNS[name](site) for site in sites]).clip(0, 1e30)
            for name in ("loss", "loss_rms")
        )
        for name, gained in (("losses", loss), ("times", 1)):
            held = self.by_site(name, 0, numbers)
            held *= self.gamma
            held[numbers] += gained
        sigma = math.sqrt(max(0, (rms**2 - loss**2).max()))
        self.remember(rounds=self.gamma * self.recall("rounds", 0) + 1, sigma=sigma)
