"""The start of each session: keys, matching rows, and the labels' classes or scale."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from pydantic import Json

from fedcore.errors import Refused
from fedcore.job import LISTS, Job
from fedcore.messages import Advert, Count, Name
from fedcore.preparation import Levels, Outline, Plain, Preparation, Sums
from fedcore.preparing.agreement import Mismatch
from fedcore.preparing.columns import draft_from
from fedcore.preparing.levels import with_levels
from fedcore.preparing.scaling import scaled_target
from fedcore.tables.spelling import quoted
from fedcore.text import flag, listing
from fedcore.vertical.alignment import TOKEN, intersect
from fedcore.vertical.plan import VerticalPlan
from fedcore.vertical.relay import Ask, Relay

FEWEST_ROWS = 30


class Columns(Plain):
    features: tuple[Name, ...]
    left_out: dict[Name, Name]


class Setting(NamedTuple):
    """All that the server learns of the parties' data."""

    holders: list[int]
    labels: Preparation
    columns: list[Columns]
    own_rows: list[int]
    shared_rows: int
    training_rows: int
    steps: list[int]  # in an epoch of each party's stream


async def ask_all(
    relay: Relay, action: str, *terms: Any, told: Any = None, among: Sequence[int] = ()
) -> list[Any]:
    return await relay.ask([Ask(party, action, terms, told) for party in among or range(len(relay.parties))])


async def align(relay: Relay, session: int, fewest: int) -> tuple[list[Any], list[int], int]:
    """What each party tells once it knows the shared rows; the count of its own, and of the shared."""
    await ask_all(relay, "meet", *await ask_all(relay, "open", session, told=Advert))
    tokens = await ask_all(relay, "hash", told=bytes)
    flags, shared = intersect(dict(zip(relay.parties, tokens, strict=True)), fewest)
    told = tuple[bool, list[Name]] | None
    answers = await relay.ask(
        [Ask(place, "match", [flags[p]], told) for place, p in enumerate(relay.parties)]
    )
    return answers, [len(own) // TOKEN.itemsize for own in tokens], shared


async def open_session(
    relay: Relay, plan: VerticalPlan, session: int, rounds: int, log: Callable[..., None]
) -> Setting:
    """The parties end up at their state after that many rounds."""
    answers, own_rows, shared = await align(relay, session, FEWEST_ROWS)
    if None in answers:
        raise Refused("A party has joined to predict, and this server is training. Start it with --predict.")
    holders = [place for place, (holds, _) in enumerate(answers) if holds]
    _check(
        plan, [relay.parties[place] for place in holders], {name for _, named in answers for name in named}
    )
    divided = await ask_all(relay, "divide", told=tuple[Count, Count])
    labels = await _survey(relay, plan.job, holders, log)
    target = labels.target.model_dump_json()
    asks = [
        Ask(place, "build", [labels.outputs, target if place in holders else None, rounds], Columns)
        for place in range(len(relay.parties))
    ]
    columns, steps = await relay.ask(asks), [own for _, own in divided]
    return Setting(holders, labels, columns, own_rows, shared, divided[holders[0]][0], steps)


def _check(plan: VerticalPlan, holders: list[str], named: set[str]) -> None:
    job, takes = plan.job, plan.method.takes_holders
    if not holders:
        lack = f"a column {quoted(job.target)}" if job.target else "named a column to predict"
        raise Refused(f"No party has {lack}. Give its name with --target, to serve or to the holder's join.")
    if takes == "one" and len(holders) > 1:
        raise Refused(
            f"Parties {listing(holders)} all have the labels' column, and this method takes one holder. "
            "Use --method cascade, or remove the column from all but one."
        )
    if takes == "all" and len(holders) < job.clients:
        raise Refused(f"afsgd-vp needs the labels at every party, not only at {listing(holders)}. Use vfb2.")
    for option in LISTS:
        for name in set(getattr(job, option)) - named:
            raise Refused(f"{flag(option)} names {quoted(name)}, which no party has. Check its spelling.")


async def _survey(relay: Relay, job: Job, holders: list[int], log: Callable[..., None]) -> Preparation:
    """The horizontal survey, among the holders and about the labels alone."""
    job, remarks = job.model_copy(update=dict.fromkeys(LISTS, ()) | {"data": "table"}), list[str]()

    async def ask(question: str, told: Any, draft: Preparation | None) -> dict[str, Any]:
        found = await ask_all(
            relay, "survey", question, draft and draft.model_dump_json(), told=told, among=holders
        )
        return {relay.parties[place]: own for place, own in zip(holders, found, strict=True)}

    try:
        draft = draft_from(await ask("outline", Json[Outline], None), job, remarks)
        draft = with_levels(await ask("levels", Json[Levels], draft), draft, job, remarks)
    except Mismatch as error:
        raise Refused(f"Party {error.site} does not fit the others: {error.reason}.") from None
    sums = np.sum([own.target for own in (await ask("sums", Json[Sums], draft)).values()], axis=0)
    for remark in remarks:
        log("warning", text=remark)
    return draft.model_copy(update={"target": scaled_target(draft.target, sums, job)})
