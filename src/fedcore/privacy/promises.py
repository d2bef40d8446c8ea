"""What --dp can name. Both ends work out the same noise from the job, so neither takes the other's word."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from fedcore.aggregation.blocks import BLOCK
from fedcore.aggregation.sums import length
from fedcore.errors import Refused
from fedcore.job import EXTERNAL, Job
from fedcore.keystream import Keystream
from fedcore.messages import Task
from fedcore.pieces import Positive, Share, Slot, names_a_file
from fedcore.presets import POOLED
from fedcore.privacy import accounting
from fedcore.privacy.accounting import Rdp, epsilon_of, exact_multiplier, gaussian, multiplier_for, poisson

USUAL_DELTA = 1e-5
# A release besides training gets the noise that it would need for this share of epsilon, were it alone.
SHARES = {"rows": 0.2, "scores": 0.2, "levels": 0.4, "sums": 0.25}

SMALLEST_BATCH, MOST_STEPS = 64, 16  # in an epoch, if the job sets no batch size

Sampling = Literal["poisson", "fixed"]


@dataclass(kw_only=True, frozen=True)
class Promise:
    unit: ClassVar[str] = "client"
    is_kept_by_sites: ClassVar[bool] = True  # they add the noise and count the budget themselves

    epsilon: Annotated[float, Field(ge=0.05, le=1000)]
    delta: Annotated[float, Field(ge=1e-15, le=1e-3)] = USUAL_DELTA
    turns: PositiveInt | None = None  # that each site's budget pays for

    def turns_in(self, job: Job) -> int:
        cohort = job.clients if job.method == POOLED else min(job.per_round, job.clients)
        return self.turns or math.ceil(job.rounds * cohort / job.clients)

    @property
    def stated_delta(self) -> float:
        return self.delta

    def check(self, job: Job) -> None:
        """Raise Refused if it could not be kept. Sites call this too."""

    def released(self, job: Job, delta: Tensor, noise: Keystream) -> Tensor:
        """What a site lets out of its update, which may be overwritten."""
        return delta


PROMISES: Slot[Promise] = Slot("dp", base=Promise)


def promise_of(job: Job) -> Promise | None:
    return _built(job.dp) if job.dp else None


@lru_cache(maxsize=8)
def _built(spec: str) -> Promise:
    if names_a_file(spec):
        raise Refused("--dp takes no file of your own: a site must know what it is promised.")
    return PROMISES.build(spec)


class Scheme(NamedTuple):
    """How a run under central privacy is accounted."""

    sampling: Sampling | None  # of secret cohorts
    rate: float
    releases: int  # with sampling, of the model; without, that hold an update of any one site
    multiplier: float = math.nan

    def rdp(self, releases: int) -> Rdp:
        if self.sampling is None:
            return releases * gaussian(self.multiplier)
        sampled = poisson if self.sampling == "poisson" else accounting.fixed_size
        return releases * sampled(self.rate, self.multiplier)


@PROMISES.register("central")
@dataclass(kw_only=True, frozen=True)
class Central(Promise):
    """The server clips whole updates and adds noise to their sum (McMahan et al. 2018; Andrew et al. 2021).
    It hides a client from all but the server, and needs hundreds of clients."""

    is_kept_by_sites = False

    clip: Positive = 0.1  # at first
    quantile: Share = 0.5
    adapt: Share = 0.2

    def scheme(self, job: Job) -> Scheme:
        """Of those that are valid for how the job chooses its sites, the one with the least noise."""
        schemes = [Scheme(None, 1, self.turns_in(job))]
        if job.can_hide_cohorts and not self.turns and job.selector in ("poisson", "random"):
            sampling: Sampling = "poisson" if job.selector == "poisson" else "fixed"
            schemes.append(Scheme(sampling, job.per_round / job.clients, job.rounds))
        calibrated = (_calibrated(*scheme[:3], self.epsilon, self.delta) for scheme in schemes)
        return min(calibrated, key=lambda scheme: scheme.multiplier)


@lru_cache(maxsize=8)
def _calibrated(
    sampling: Sampling | None, rate: float, releases: int, epsilon: float, delta: float
) -> Scheme:
    scheme = Scheme(sampling, rate, releases)
    try:
        found = multiplier_for(lambda z: scheme._replace(multiplier=z).rdp(releases), epsilon, delta)
    except Refused:
        if sampling is None:
            raise
        found = math.inf
    return scheme._replace(multiplier=found)


@PROMISES.register("local")
@dataclass(kw_only=True, frozen=True)
class Local(Promise):
    """Each site clips its update and adds noise itself (Balle and Wang 2018).
    It hides a client from the server too, and needs many thousands of clients."""

    clip: Positive = 0.1
    noise: Literal["gaussian", "laplace"] = "gaussian"

    @property
    def stated_delta(self) -> float:
        return self.delta if self.noise == "gaussian" else 0

    def released(self, job: Job, delta: Tensor, noise: Keystream) -> Tensor:
        """Any two clipped updates are at most twice the bound apart."""
        turns = self.turns_in(job)
        if self.noise == "laplace":
            own = float(torch.linalg.vector_norm(delta, 1, dtype=torch.float64))
            draw, scale = noise.laplace, 2 * self.clip * turns / self.epsilon
        else:  # Gaussian releases compose exactly into one
            own, draw = length(delta), noise.normal
            scale = 2 * self.clip * math.sqrt(turns) * exact_multiplier(self.epsilon, self.delta)
        for block in delta.split(BLOCK):  # in float64, so that rounding comes only after the noise
            block.copy_(draw(len(block)).mul_(scale).add_(block, alpha=self.clip / max(self.clip, own)))
        return delta


class Steps(NamedTuple):
    """One task's DP-SGD."""

    number: int
    rate: float  # the chance that a row is in a batch
    batch: float  # the size that is expected
    multiplier: float
    clip: float


@PROMISES.register("record")
@dataclass(kw_only=True, frozen=True)
class Record(Promise):
    """DP-SGD at each site (Abadi et al. 2016). It hides any one row from everybody. For a few large sites."""

    unit = "record"

    clip: Positive = 1.0

    def check(self, job: Job) -> None:
        if job.model == EXTERNAL:
            raise Refused(
                f"--dp {job.dp} must clip each row's gradient, which it cannot do inside a site's own loop. "
                "Give the model as --model FILE.py:function, or protect whole sites.",
                {"dp": f"local:epsilon={self.epsilon:g}"},
            )

        besides = self.besides_training(not job.has_public_encoding)
        if epsilon_of(besides, self.training_delta) > 0.9 * self.epsilon:
            raise Refused(
                f"--dp {job.dp} would leave nothing for training. Keep epsilon from 0.1 to 100, and "
                "delta over 1e-12."
            )

    @property
    def training_delta(self) -> float:
        """The other half is for the chance that the survey lets out a value that one row alone has."""
        return self.delta / 2

    def besides_training(self, has_survey: bool) -> Rdp:
        releases = SHARES if has_survey else ("rows", "scores")
        return np.asarray(sum(gaussian(self.side_multiplier(release)) for release in releases))

    def side_multiplier(self, release: str) -> float:
        return exact_multiplier(SHARES[release] * self.epsilon, self.training_delta)

    def shrinkage(self, round_number: int) -> float:
        """Of the clipping bound and the learning rate."""
        return 1.0

    def steps(self, job: Job, rows: int, task: Task) -> Steps:
        """`rows` is the noisy count, so that nothing here depends on the true one."""
        batches = max(1, round(rows / (job.batch_size or max(SMALLEST_BATCH, rows / MOST_STEPS))))
        steps = self.turns_in(job) * job.epochs * batches
        multiplier = _sgd_multiplier(self, batches, steps, not job.has_public_encoding)
        clip = self.clip * self.shrinkage(task.round)
        return Steps(
            math.ceil(min(1, task.work) * job.epochs * batches), 1 / batches, rows / batches, multiplier, clip
        )


@lru_cache(maxsize=1024)
def _sgd_multiplier(promise: Record, batches: int, steps: int, has_survey: bool) -> float:
    besides = promise.besides_training(has_survey)
    return multiplier_for(
        lambda z: besides + steps * poisson(1 / batches, z), promise.epsilon, promise.training_delta
    )


@PROMISES.register("mapa")
@dataclass(kw_only=True, frozen=True)
class Mapa(Record):
    """record, in ever longer stages with ever smaller bounds and rates (ours, after Li et al. 2019)."""

    theta: Annotated[float, Field(ge=0.1, lt=1)] = 0.8
    stage: PositiveInt = 10  # rounds in the first

    def shrinkage(self, round_number: int) -> float:
        factor, end = 1.0, float(self.stage)
        while round_number > end:
            factor *= self.theta
            end += self.stage / factor
        return factor
