"""Before the first round: wait for the sites, and settle the initial model."""

import math

from fedcore.layout import is_finite
from fedcore.programs.dispatcher import Assignment
from fedcore.programs.run import Run


async def open_run(run: Run) -> None:
    if run.resumed:
        run.log("resumed", rounds=run.progress.rounds, expecting=list(run.attendance.excused))
        while run.attendance.excused:
            await _idle(run)
    else:
        await _gather(run)
        while not await _settle_model(run):
            await _gather(run)
    run.start_clock()
    run.log("started", sites=len(run.attendance.online), rounds=run.progress.rounds)


async def _gather(run: Run) -> None:
    """Wait for every site. With a quorum, start without the rest once they have had time to join."""
    job, online = run.job, run.attendance.online
    start_by = math.inf
    while len(online) < job.clients:
        if not job.quorum or len(online) < run.plan.pace.minimum:
            start_by = math.inf
        elif run.port.now() >= start_by:
            return
        else:
            start_by = min(start_by, run.port.now() + job.patience / 3)
        await _idle(run, start_by)


async def _settle_model(run: Run) -> bool:
    layout = run.origin.layout
    assert layout, "a site that is online has described it"
    if initial := run.origin.take_initial():
        await run.begin(layout, initial)
        return True
    site = run.roster.sites[next(iter(run.attendance.online))]
    task = run.new_task("upload", site)
    patience = run.job.patience
    run.dispatcher.assign(
        Assignment(site=site, task=task, weights={}, expect=layout.whole, patience=patience, adaptive=False)
    )
    while site.id in run.dispatcher.awaited:
        answer = await run.dispatcher.next_answer()
        if answer and answer.assignment and answer.assignment.task is task:
            if answer.fault or not all(is_finite(answer.tensors[name]) for name in layout.moving):
                problem = answer.fault or "they hold NaN or infinity"
                run.attendance.refuse(site.id, f"its weights cannot start the run: {problem}")
                return False
            await run.begin(layout, answer.tensors)
            return True
        if answer and not answer.assignment:
            run.reject(answer.site, answer.fault or "")
    run.dispatcher.withdraw(site.id)
    run.dispatcher.refresh(site.id)
    if site.id in run.attendance.online:  # it hangs: ask the others first
        run.attendance.online[site.id] = run.attendance.online.pop(site.id)
    return False


async def _idle(run: Run, until: float = math.inf) -> None:
    answer = await run.dispatcher.next_answer(until)
    if answer and answer.fault:
        run.reject(answer.site, answer.fault)
