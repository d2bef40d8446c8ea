"""Which pieces cannot work together. privacy/combinations.py has the same for the guards."""

from fedcore.aggregation import Aggregator, ServerStep
from fedcore.compression import Codec, Split
from fedcore.data import PARTITIONS
from fedcore.data.dataset import dataset_of
from fedcore.data.loading import path_in
from fedcore.defaults import sites_bring_their_own
from fedcore.errors import Refused
from fedcore.job import EXTERNAL, Job
from fedcore.models import MODELS
from fedcore.selection import Pacer, Selector
from fedcore.text import flag
from fedcore.training import LocalRule


def check_sites_side(job: Job, local: LocalRule) -> None:
    if job.model == EXTERNAL:
        if job.local != "plain":
            raise Refused(
                f"Sites that bring their own loop would ignore the local rule {job.local}. "
                "Add it to that loop instead.",
                {"local": "plain"},
            )
        for option in ("explain", "baseline"):
            if getattr(job, option):
                raise Refused(
                    f"{flag(option)} needs the sites' rows, which stay inside their own loops "
                    "with --model external.",
                    {option: False},
                )
        return
    if len(job.models) > 1 and not local.mixes_models:
        raise Refused(
            "Weights of different architectures cannot be averaged. Use fedproto, fedmd or feddf.",
            {"method": "fedproto"},
        )
    for spec in job.models:
        MODELS.build(spec)
    local.check(job)
    PARTITIONS.build(job.partition or "iid")
    if sites_bring_their_own(job.data) and not (job.target or dataset_of(job.data).targets):
        raise Refused("Say which column of the sites' tables to predict, with --target.")
    if job.event and job.task:
        raise Refused("--event makes the task survival, so leave out --task.")


def check_public(job: Job) -> None:
    if not job.public:
        raise Refused("This method compares models on public rows. Name a file of them with --public.")
    if not sites_bring_their_own(job.data) and path_in(job.public).resolve() == path_in(job.data).resolve():
        raise Refused("--public names the sites' own data, test rows included. Use other rows.")
    path_in(job.public)


def check_exchange(job: Job, local: LocalRule, selector: Selector, step: ServerStep, codec: Codec) -> None:
    """For a local rule that changes what travels."""
    has_half = local.replaces("around") or local.mixes_models
    clashes = {
        "selector": selector.replaces("around", "own_update") or (has_half and selector.reads_lengths),
        "split": job.split,
        "server_step": has_half and step.from_present,
        "codec": has_half and (codec.may_skip or codec.is_summed),
        "keep_updates": has_half and job.keep_updates,
    }
    instead = {"selector": "random", "server_step": "sgd", "keep_updates": False}
    if unfit := [option for option, clash in clashes.items() if clash]:
        raise Refused(
            f"--local {job.local} changes what travels, and {_named(job, unfit[0])} counts on plain weights.",
            {option: instead.get(option, "none") for option in unfit},
        )


def check_tailoring(job: Job, local: LocalRule, selector: Selector, codec: Codec) -> None:
    """For an aggregator that sends sites models of their own."""
    clashes = {
        "mode": job.mode != "sync" and not isinstance(selector, Pacer),
        "server_step": job.server_step != "sgd",
        "selector": selector.reads_lengths or selector.replaces("own_update"),
        "local": not local.has_global,
        "codec": codec.both or codec.may_skip,
        "split": job.split,
        "ledger": job.ledger,
    }
    instead = {"mode": "sync", "server_step": "sgd", "selector": "random", "local": "plain", "ledger": False}
    if unfit := [option for option, clash in clashes.items() if clash]:
        raise Refused(
            f"This method keeps several models, and {_named(job, unfit[0])} counts on one for all sites.",
            {option: instead.get(option, "none") for option in unfit},
        )


def _named(job: Job, option: str) -> str:
    return flag(option) if (value := getattr(job, option)) is True else f"{flag(option)} {value}"


def check_transfer(
    job: Job, aggregator: Aggregator, selector: Selector, step: ServerStep, codec: Codec, split: Split
) -> None:
    if codec.is_sparse and aggregator.by_coordinate:
        raise Refused(
            f"--aggregator {job.aggregator} takes the middle of each weight's values, and under --codec "
            f"{job.codec} that is nearly always zero. Use a codec that sends every weight.",
            {"codec": "int8"},
        )
    if job.split and codec.both:
        raise Refused(
            f"--codec {job.codec} encodes steps of the whole model, so not with --split.", {"codec": "int8"}
        )
    if codec.is_summed and (job.split or step.from_present or selector.reads_lengths):
        culprit = "selector" if selector.reads_lengths else "split" if job.split else "server_step"
        raise Refused(
            f"{flag(culprit)} {getattr(job, culprit)} needs single updates, and --codec {job.codec} gives "
            "the server only their sum.",
            {"codec": "top-k"},
        )
    if split.by_class and job.model == EXTERNAL:
        raise Refused(f"--split {job.split} needs the sites' labels, which stay inside their own loops.")
    if aggregator.is_judged and job.model == EXTERNAL:
        raise Refused(
            f"--aggregator {job.aggregator} needs the sites' rows, which stay inside their own loops."
        )
