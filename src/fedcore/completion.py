"""From the settings that a user gave to a whole job."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError

from fedcore.defaults import (
    DEFAULTS,
    TABLE,
    WITH_EVERY_SITE,
    implied_by,
    is_fair,
    model_for,
    name_in,
    split_data,
    suited_to,
    suited_to_vertical,
    turns_for,
    usual_buffer,
)
from fedcore.errors import Refused
from fedcore.job import COLUMNS, EXTERNAL, LISTS, SWITCHES, Job
from fedcore.pieces import names_a_file
from fedcore.presets import METHODS, ONE_PARTY, POOLED
from fedcore.text import flag, suggest


def make_job(settings: Mapping[str, Any]) -> Job:
    """Check the settings, and complete them from the method's preset and the defaults."""
    given = {key: _tidied(key, value) for key, value in settings.items() if not _is_unset(key, value)}
    for key, value in given.items():
        if key not in Job.model_fields:
            raise Refused(f"There is no option '{key}'. {suggest(key, Job.model_fields)}")
        if isinstance(value, bool) and key not in SWITCHES:  # pydantic would read `true` as 1
            raise Refused(f"{flag(key)} takes a value, not true or false.")
    method = _validate(given).method
    if method is not None and method not in METHODS:
        raise Refused(f"There is no method '{method}'. {suggest(method, METHODS)}")
    preset = METHODS.get(method or "", {})
    if given.get("model") == EXTERNAL:  # fedcore never sees those sites' rows
        preset = preset | {"explain": False}
    given = ({"data": TABLE} if "target" in given else {}) | given
    if "vertical" in preset | given or "parties" in given:
        return _vertical_job(preset if "vertical" in preset else {}, given)
    if unused := [name for name in ("key", "holders") if name in given]:
        raise Refused(f"{flag(unused[0])} is for vertical learning. Add --parties, or leave it out.")
    given = preset | given
    given = implied_by(given) | given
    job = _validate(given)
    suited = suited_to(split_data(job.data)[0], job.mode, job.aggregator, job.dp)
    job = _validate(suited | given)
    dependent: dict[str, Any] = {"per_round": min(job.clients, suited.get("per_round", job.clients))}
    dependent |= {"model": model_for(job.local, job.model), **turns_for(job.local, suited, job.clients)}
    if job.selector.partition(":")[0] in WITH_EVERY_SITE:
        dependent["per_round"] = job.clients
    if job.optimizer == "adam":
        dependent["lr"] = 0.003
    elif names_a_file(job.model):  # the higher rates were tuned on the built-in models
        dependent["lr"] = min(suited["lr"], 0.1)
    if method == POOLED:  # as many passes over the rows as the federation makes
        dependent |= {"per_round": 1, "rounds": math.ceil(job.rounds * dependent["per_round"] / job.clients)}
    job = _validate(suited | dependent | given)
    if (job.dp or "").startswith("central") and job.can_hide_cohorts:  # which needs the least noise
        dependent["selector"] = "poisson"
    return _validate(suited | dependent | {"server_step": _server_step_for(job)} | given)


def _server_step_for(job: Job) -> str:
    """Momentum undoes most of the harm of sites that differ. A short run gets less, or it would overshoot."""
    data_format, mode, per_round, dp = split_data(job.data)[0], job.mode, job.per_round, job.dp
    momentum = min(0.9, round(1 - 8 / job.rounds, 2))
    if mode == "async" and not is_fair(job.aggregator) and name_in(dp or "") != "central":
        return "mix"
    if dp:  # momentum adds up the noise too, unless a large cohort has made that small
        is_shared = mode == "sync" and name_in(dp) == "central"
        momentum = min(momentum, round(1 - 15 / per_round, 2)) if is_shared else 0
    if "lr_decay" not in DEFAULTS[data_format] or momentum <= 0:
        return "sgd"
    gentler = ["lr=4"] * (
        data_format == "femnist" and is_fair(job.aggregator)
    )  # its 40 at once would oscillate
    if mode == "async":  # as long a memory, counted in updates, as in semi-async
        return "qhm:" + ",".join([*gentler, f"momentum={1 - 0.02 / usual_buffer(per_round):.4g}"])
    if mode == "semi-async":
        return ":".join(["qhm", *gentler])
    # What a codec holds back comes late, and plain momentum then oscillates.
    return f"sgd:momentum={momentum}" + ",nesterov=true" * bool(job.codec)


def _vertical_job(preset: Mapping[str, Any], given: Mapping[str, Any]) -> Job:
    job = _validate({**preset, **given})
    if job.method and not preset and job.method not in ONE_PARTY:
        known = [name for name, own in METHODS.items() if "vertical" in own]
        raise Refused(f"--method {job.method} is not for --parties. Choose from {', '.join(known)}.")
    vertical = job.vertical or ("split" if job.mode == "sync" else "vafl")
    parties = job.parties or max(2, job.clients)
    present = 1 if job.method in ONE_PARTY else parties
    sizes = {"vertical": vertical, "parties": parties, "clients": present, "per_round": present}
    return _validate(
        {**suited_to_vertical(vertical, job.optimizer if "optimizer" in given else None), **sizes, **given}
    )


def _is_unset(key: str, value: Any) -> bool:
    """`none` lets a comparison include the default, as in --attack none --attack alie."""
    return value is None or (isinstance(value, str) and value.lower() == "none" and key not in COLUMNS)


def _tidied(key: str, value: Any) -> Any:
    """Names may be typed in any letter case. Paths and parameters are left as they are."""
    if key in LISTS and isinstance(value, str):
        return (value,)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not isinstance(value, str) or key in ("init", "trace", "public", *COLUMNS) or names_a_file(value):
        return value
    if key == "data" and value.partition(":")[0].strip().lower() not in DEFAULTS:
        return value
    name, colon, parameters = value.strip().partition(":")
    return name.lower() + colon + parameters


def _validate(settings: Mapping[str, Any]) -> Job:
    with refusing_invalid():
        return Job(**settings)


@contextmanager
def refusing_invalid() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        key, value = str(first["loc"][0]), first["input"]
        advice = f"{first['msg']}."
        if first["type"] == "literal_error":
            advice = suggest(str(value), re.findall(r"'(.*?)'", first["msg"]))
        raise Refused(f"{flag(key)} cannot be {value!r}. {advice}") from None
