"""Before there is a model: agreeing with the sites on how their data is encoded."""

from collections.abc import AsyncIterator, Mapping
from typing import TypeVar

import numpy as np
from pydantic import ValidationError

from fedcore.errors import BadUpdate, Refused
from fedcore.messages import Step, Turn
from fedcore.preparation import Levels, Outline, Preparation, Question, Sums
from fedcore.preparing.agreement import OFF_THE_POINT, Mismatch
from fedcore.preparing.columns import draft_from
from fedcore.preparing.scaling import Survey
from fedcore.privacy import Record, promise_of
from fedcore.privacy.survey import PrivateSurvey
from fedcore.programs.run import Run
from fedcore.programs.waiting import gather, idle
from fedcore.secure.ring import Buffer, Ring
from fedcore.secure.summing import SecureSum
from fedcore.text import natural_order
from fedcore.wire.frames import MAX_RECORD_BYTES, TensorSpec

Found = TypeVar("Found", Levels, Sums, Turn)
Cohort = Mapping[str, Outline]


class _Lost(Exception):
    """A site that had been asked has gone."""


async def survey(run: Run) -> Preparation:
    """If a site drops out or is refused, this waits for it or another, and starts again."""
    promise, ask_for_sums = promise_of(run.job), _summed_securely if run.job.secure_aggregation else _sums
    while True:
        await gather(run, run.attendance.outlines)
        # In order of name, so that the order of arrival leaves no trace.
        cohort = dict(sorted(run.attendance.outlines.items(), key=lambda item: natural_order(item[0])))
        steps = PrivateSurvey(promise, len(cohort)) if isinstance(promise, Record) else Survey()
        remarks: list[str] = []
        try:
            draft = draft_from(cohort, run.job, remarks)
            draft = steps.with_levels(
                await _ask(run, cohort, "levels", draft, Levels), draft, run.job, remarks
            )
            sums = await ask_for_sums(run, cohort, draft, steps.lengths(draft))
            preparation = steps.with_sums(sums, draft, run.job, remarks)
        except Mismatch as mismatch:
            run.attendance.refuse(mismatch.site, mismatch.reason)
        except _Lost:
            pass
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise run.stop(Refused(f"The sites' data cannot be encoded: {problem}. Use --drop.")) from None
        except BadUpdate as error:
            raise run.stop(Refused(f"The sites' sums cannot be added: {error}. Start again.")) from None
        except Refused as error:
            raise run.stop(error) from None
        else:
            for remark in remarks:
                run.log("warning", text=remark)
            return preparation


async def _sums(run: Run, cohort: Cohort, draft: Preparation, lengths: list[int]) -> dict[str, Sums]:
    found = await _ask(run, cohort, "sums", draft, Sums)
    for site, sums in found.items():
        if list(map(len, (*sums.features, sums.target))) != lengths:
            raise Mismatch(site, OFF_THE_POINT)
    return found


async def _summed_securely(
    run: Run, cohort: Cohort, draft: Preparation, lengths: list[int]
) -> dict[str, Sums]:
    ring, adverts = Ring(0, {"sums": TensorSpec("float64", (sum(lengths),))}), {}
    if ring.nbytes > 0.95 * MAX_RECORD_BYTES:
        raise Refused("There are too many columns to sum securely. Describe them with --public FILE.")
    for site, turn in (await _ask(run, cohort, "sums", draft, Turn)).items():
        try:
            adverts[site] = run.advert_of(site, turn)
        except BadUpdate as error:
            raise Mismatch(site, str(error)) from None

    async def ask(steps: Mapping[str, Step]) -> AsyncIterator[tuple[str, Turn, Buffer | None]]:
        for site, turn in (await _ask(run, cohort, "sums", draft, Turn, steps)).items():
            if len(turn.masked) != ring.nbytes * (steps[site].phase == "mask"):
                raise Mismatch(site, OFF_THE_POINT)
            yield site, turn, np.frombuffer(turn.masked, np.uint8) if turn.masked else None

    total = await SecureSum(
        ring, adverts, run.job.fewest_updates, run.progress.run, ask, run.port.compute
    ).run()
    *features, target = (tuple(part.tolist()) for part in total.sums["sums"].split(lengths))
    return {"": Sums(features=tuple(features), target=target)}


async def _ask(
    run: Run,
    cohort: Cohort,
    question: Question,
    draft: Preparation,
    kind: type[Found],
    steps: Mapping[str, Step] | None = None,
) -> dict[str, Found]:
    attendance, found = run.attendance, dict[str, Found]()
    attendance.ask(cohort, question, draft, steps)
    while True:
        if any(attendance.outlines.get(site) is not outline for site, outline in cohort.items()):
            raise _Lost
        if len(attendance.findings) == len(cohort):
            break
        await idle(run)
    for site in cohort:
        if not isinstance(findings := attendance.findings[site], kind):
            raise Mismatch(site, OFF_THE_POINT)
        found[site] = findings
    return found
