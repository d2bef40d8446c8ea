"""Waiting for sites while no task is out."""

import math
from collections.abc import Sized

from fedcore.programs.run import Run


async def gather(run: Run, arrived: Sized) -> None:
    """Wait for every site. With a quorum, start without the rest once they have had time to join."""
    job, start_by = run.job, math.inf
    while len(arrived) < job.clients:
        if not job.quorum or len(arrived) < run.plan.pace.minimum:
            start_by = math.inf
        elif run.port.now() >= start_by:
            return
        else:
            start_by = min(start_by, run.port.now() + job.patience / 3)
        await idle(run, start_by)


async def idle(run: Run, until: float = math.inf) -> None:
    answer = await run.dispatcher.next_answer(until)
    if answer and answer.fault:
        run.reject(answer.site, answer.fault)


def is_stalled_by_budget(run: Run) -> bool:
    return bool(run.roster.retired) and not (run.dispatcher.awaited or run.dispatcher.free)


def is_out_of_budget(run: Run) -> bool:
    """Whether too few of the sites that are here have any left. The absent are not waited for."""
    if not is_stalled_by_budget(run):
        return False
    able = run.roster.unspent - run.roster.quarantined
    return sum(map(run.attendance.is_present, able)) < run.plan.pace.minimum
