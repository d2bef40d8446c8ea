"""Before there is a model: agreeing with the sites on how their data is encoded."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from fedcore.errors import Refused
from fedcore.preparation import Levels, Outline, Preparation, Question, Sums
from fedcore.preparing.agreement import OFF_THE_POINT, Mismatch
from fedcore.preparing.columns import draft_from
from fedcore.preparing.levels import with_levels
from fedcore.preparing.scaling import with_sums
from fedcore.programs.run import Run
from fedcore.programs.waiting import gather, idle
from fedcore.text import natural_order

ANSWERS = {"levels": Levels, "sums": Sums}


class _Lost(Exception):
    """A site that had been asked has gone."""


async def survey(run: Run) -> Preparation:
    """If a site drops out or is refused, this waits for it or another, and starts again."""
    while True:
        await gather(run, run.attendance.outlines)
        # In order of name, so that the order of arrival leaves no trace.
        cohort = dict(sorted(run.attendance.outlines.items(), key=lambda item: natural_order(item[0])))
        remarks: list[str] = []
        try:
            draft = draft_from(cohort, run.job, remarks)
            draft = with_levels(await _ask(run, cohort, "levels", draft), draft, run.job, remarks)
            preparation = with_sums(await _ask(run, cohort, "sums", draft), draft, run.job, remarks)
        except Mismatch as mismatch:
            run.attendance.refuse(mismatch.site, mismatch.reason)
        except _Lost:
            pass
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise run.stop(Refused(f"The sites' data cannot be encoded: {problem}. Use --drop.")) from None
        except Refused as error:
            raise run.stop(error) from None
        else:
            for remark in remarks:
                run.log("warning", text=remark)
            return preparation


async def _ask(run: Run, cohort: Mapping[str, Outline], question: Question, draft: Preparation) -> Any:
    attendance = run.attendance
    attendance.ask(cohort, question, draft)
    while True:
        if any(attendance.outlines.get(site) is not outline for site, outline in cohort.items()):
            raise _Lost
        if len(attendance.findings) == len(cohort):
            break
        await idle(run)
    for site, findings in attendance.findings.items():
        if not isinstance(findings, ANSWERS[question]):
            raise Mismatch(site, OFF_THE_POINT)
    return {site: attendance.findings[site] for site in cohort}
