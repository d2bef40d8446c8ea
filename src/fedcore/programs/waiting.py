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
