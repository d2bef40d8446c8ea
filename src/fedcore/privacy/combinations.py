"""What cannot go with --dp, --secure-aggregation or --ledger, and what to do instead."""

from collections.abc import Mapping

from fedcore.aggregation import Aggregator, ServerStep
from fedcore.aggregation.mean import FedAvg
from fedcore.compression import Codec, Split
from fedcore.defaults import FEWEST_IN_A_SUM
from fedcore.errors import Refused
from fedcore.job import Job
from fedcore.layout import Layout
from fedcore.models import build_model
from fedcore.preparation import Preparation
from fedcore.privacy.discretion import RUNNING_STATISTICS
from fedcore.privacy.promises import Central, Promise, Record, promise_of
from fedcore.privacy.sgd import RowGradients
from fedcore.selection import Pacer, Selector
from fedcore.text import flag
from fedcore.training import LOCAL_RULES

MOST_IN_A_SUM = 10_000
SECURE = "--secure-aggregation"
# What to set an option to, where it is the one that has to go.
INSTEAD = {
    "aggregator": "fedavg",
    "selector": "random",
    "modulation": "steady",
    "server_step": "sgd",
    "local": "plain",
    "explain": False,
    "baseline": False,
    "codec": "none",
    "split": "none",
}


class Combination:
    def __init__(
        self, job: Job, rule: Aggregator, selector: Selector, step: ServerStep, codec: Codec, split: Split
    ) -> None:
        """`rule` is the job's own, with nothing around it."""
        self._job, self._rule, self._selector, self._step = job, rule, selector, step
        self._codec, self._split, self._guard = codec, split, SECURE
        self._local = LOCAL_RULES.build(job.local)
        self._faults: list[Refused] = []

    def check(self) -> None:
        job = self._job
        if job.secure_aggregation:
            self._check_secure()
            self._check_withheld()
        if promise := promise_of(job):
            self._guard = f"--dp {job.dp}"
            promise.check(job)
            if isinstance(promise, Central):
                self._check_central()
            self._check_local(promise)
            self._check_withheld()
            self._check_encoding(promise)
        if job.ledger or job.keep_updates:
            self._check_ledger()
        if self._faults:  # the first is named, and the alternative mends them all
            fix = {option: value for fault in reversed(self._faults) for option, value in fault.fix.items()}
            raise Refused(str(self._faults[0]), fix)

    def _fault(self, reason: str, fix: Mapping[str, object]) -> None:
        self._faults.append(Refused(reason, fix))

    def _refuse(self, option: str, is_unsound: object, why: str) -> None:
        if is_unsound:
            value = getattr(self._job, option)
            named = flag(option) if value is True else f"{flag(option)} {value}"
            self._fault(f"{named} cannot go with {self._guard}: {why}.", {option: INSTEAD[option]})

    def _check_withheld(self) -> None:
        """Under either, a site tells nothing of its own but the update."""
        job, rule, selector = self._job, self._rule, self._selector
        unseen = "and the server never sees those"
        self._refuse(
            "aggregator", rule.reads_reports or rule.is_judged, f"it needs each site's scores, {unseen}"
        )
        is_curious = selector.asks or selector.reads_lengths or selector.reads_reports
        self._refuse("selector", is_curious, f"it chooses by what each site's data gives, {unseen}")
        self._refuse("modulation", job.modulation != "steady", f"it follows each site's losses, {unseen}")
        self._refuse("split", self._split.by_class, "sites would tell their counts of each class")
        self._refuse("codec", self._codec.may_skip, "whether a site skips would tell on its update")
        self._refuse("local", not self._local.shares, "nothing is shared, so nothing is protected")
        self._refuse("baseline", job.baseline, "each site would tell its exact scores")
        self._refuse(
            "explain",
            job.explain,
            "each site's attributions would show. A site can run `fedcore explain` itself",
        )

    def _check_secure(self) -> None:
        job, sums = self._job, "and the server sees only their sum"
        if job.mode == "async":
            self._fault(
                f"--mode async cannot go with {SECURE}: it applies each update alone, and a sum of one hides "
                "nothing.",
                {"mode": "semi-async"},
            )
        self._refuse("aggregator", type(self._rule) is not FedAvg, f"it reads single updates, {sums}")
        self._refuse("local", self._local.reads_updates, f"it reads single updates, {sums}")
        self._refuse("selector", isinstance(self._selector, Pacer), "it may aggregate one update alone")
        self._refuse("server_step", self._step.from_present, f"it blends in single models, {sums}")
        self._refuse("split", job.split, "all sites' masks must cover the same weights")
        self._refuse(
            "codec",
            job.codec and not self._codec.is_summed,
            "each site encodes in its own way, so the encodings do not add up. Only sketch's do",
        )
        sizes = {"clients": job.clients, "buffer": job.buffer or FEWEST_IN_A_SUM}
        sizes |= {"per_round": job.per_round} if job.mode == "sync" and job.per_round < job.clients else {}
        if job.fewest_updates < 2:
            self._fault(
                f"--quorum 1 cannot go with {SECURE}: a sum of one hides nothing.",
                {"quorum": FEWEST_IN_A_SUM},
            )
        if not job.quorum and (small := [option for option, size in sizes.items() if size < FEWEST_IN_A_SUM]):
            self._fault(
                f"{flag(small[0])} {sizes[small[0]]} is too few for {SECURE}: from a sum of two, each site "
                "can work out the other's update. If only the server must not see it, add --quorum 2.",
                dict.fromkeys(small, FEWEST_IN_A_SUM),
            )
        if job.clients > MOST_IN_A_SUM:
            self._fault(f"{SECURE} takes up to {MOST_IN_A_SUM:,} --clients.", {"clients": MOST_IN_A_SUM})

    def _check_local(self, promise: Promise) -> None:
        local = self._local
        sends_more = local.replaces("around") or local.mixes_models
        self._refuse("local", sends_more, "it sends more than an update, which the accounting does not cover")
        self._refuse(
            "local",
            isinstance(promise, Record) and local.replaces("train", "personalise"),
            "it trains on the rows outside DP-SGD. It can go with --dp local or central",
        )

    def _check_central(self) -> None:
        job, bounded = self._job, "the noise is made for a plain mean, which one site can move only a little"
        others = f"{bounded}. With --dp local or record, robust rules can follow"
        self._refuse("aggregator", type(self._rule) is not FedAvg, others)
        self._refuse("selector", self._selector.replaces("around", "own_update"), others)
        self._refuse("split", job.split, "noise must go on every weight, in every round")
        self._refuse("codec", self._codec.is_summed, "the bound must hold for the update, not for its sketch")
        self._refuse("codec", self._codec.size_varies, "the logged size of an upload would tell on it")
        if job.ledger:
            self._fault(
                f"--ledger cannot go with {self._guard}: it names each update by its hash, before any noise. "
                "Use --dp local or record, whose updates are private already.",
                {"ledger": False},
            )

    def _check_encoding(self, promise: Promise) -> None:
        if not (self._job.has_public_encoding or isinstance(promise, Record)):
            self._fault(
                f"{self._guard} protects whole sites, so none can tell its columns' values or sums. Give the "
                "server public or made-up rows with --public FILE, or protect single rows.",
                {"dp": f"record:epsilon={promise.epsilon:g}"},
            )

    def _check_ledger(self) -> None:
        job, self._guard = self._job, "--ledger"
        self._refuse("split", job.split and not self._split.by_class, "a site checks the whole model's hash")
        if not job.keep_updates:
            return
        self._guard, lost = (
            "--keep-updates",
            "its part in a step is not recorded, so no audit could replay it",
        )
        if job.secure_aggregation or not job.ledger:
            reason = f"{SECURE}: the server has no single update" if job.ledger else "--no-ledger"
            self._fault(f"--keep-updates cannot go with {reason}.", {"keep_updates": False})
        self._refuse("selector", self._selector.replaces("around", "own_update", "stand_in"), lost)
        self._refuse("aggregator", self._rule.is_judged, lost)


def check_model(job: Job, preparation: Preparation, layout: Layout) -> None:
    """Each site checks its own as well. This ends a hopeless run before it begins."""
    if job.dp and layout.variances:
        raise Refused(RUNNING_STATISTICS)
    if isinstance(promise_of(job), Record):
        RowGradients(build_model(job.model, preparation, job.seed), preparation)
