"""From a vertical job to its pieces. Whatever cannot work is refused here."""

from dataclasses import dataclass

from fedcore import extras
from fedcore.aggregation import STALENESS
from fedcore.compression import CODECS, Codec
from fedcore.compression.sparse import TopK
from fedcore.errors import Refused
from fedcore.job import EXTERNAL, Job
from fedcore.models import MODELS
from fedcore.presets import ONE_PARTY
from fedcore.text import flag
from fedcore.vertical.methods import VERTICAL, Method

USUAL_SHARE = 0.4
# Every other option must be at its default.
APPLICABLE = {
    *("data", "target", "event", "task", "site_column", "drop", "category", "number", "balance", "model"),
    *("method", "mode", "vertical", "parties", "holders", "key", "clients", "per_round", "rounds", "codec"),
    *("staleness", "max_staleness", "optimizer", "lr", "lr_decay", "penalty", "batch_size", "seed", "goal"),
    *("patience", "baseline", "report", "tensorboard", "speeds", "bandwidth", "trace"),
}


@dataclass(frozen=True)
class VerticalPlan:
    job: Job
    method: Method
    codec: Codec | None


def make_vertical_plan(job: Job) -> VerticalPlan:
    assert job.vertical
    plan = VerticalPlan(job, VERTICAL.build(job.vertical), CODECS.build(job.codec) if job.codec else None)
    if isinstance(plan.codec, TopK):  # its usual share is for a model's weights, which have far more to spare
        plan.codec.share = plan.codec.share or USUAL_SHARE
    usual = {name: field.default for name, field in Job.model_fields.items() if name not in APPLICABLE}
    usual |= {"server_step": "sgd", "device": "cpu" if job.device == "cpu" else "auto"}
    if odd := [name for name, value in usual.items() if getattr(job, name) != value]:
        raise Refused(f"{flag(odd[0])} has no meaning in vertical learning. Leave it out.")
    if job.model == EXTERNAL or len(job.models) > 1:
        raise Refused(f"Vertical learning cannot use --model {job.model}. Each party may join with its own.")
    MODELS.build(job.model)
    STALENESS.build(job.staleness)
    if job.tensorboard:
        extras.require("tensorboard")
    if job.method not in ONE_PARTY:
        _check_parties(plan)
    if plan.method.is_linear:
        _check_linear(job)
    if plan.codec and (plan.codec.is_summed or plan.codec.may_skip):
        raise Refused(f"--codec {job.codec} is for updates of a whole model.", {"codec": "top-k"})
    return plan


def _check_parties(plan: VerticalPlan) -> None:
    job, takes = plan.job, plan.method.takes_holders
    if not job.clients == job.per_round == job.parties:
        raise Refused("Every party takes part in every round. Leave out --clients and --per-round.")
    if job.mode != (mode := "sync" if type(plan.method) is VERTICAL.pieces["split"] else "async"):
        raise Refused(f"--vertical {job.vertical} is {mode}. Leave out --mode.", {"mode": mode})
    if (job.holders or 1) > (1 if takes == "one" else job.clients):
        advice = "Use --method cascade or vfb2." if takes == "one" else "Raise --parties."
        raise Refused(f"--holders {job.holders} is too many here. {advice}")
    if takes == "all" and job.holders not in (None, job.clients):
        raise Refused(
            "Under afsgd-vp every party holds the labels. Use --method vfb2, or leave out --holders."
        )


def _check_linear(job: Job) -> None:
    for option, needed in {"model": "linear", "optimizer": "sgd", "codec": None, "event": None}.items():
        if (value := getattr(job, option)) != needed:
            raise Refused(
                f"--vertical {job.vertical} is plain descent on masked sums of a linear model, "
                f"so it cannot take {flag(option)} {value}. Use --method vafl for that."
            )
