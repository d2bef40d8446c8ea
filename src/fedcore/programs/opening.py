"""Before the first round: wait for the sites, and settle the initial model."""

from fedcore.layout import is_finite
from fedcore.programs.dispatcher import Assignment
from fedcore.programs.run import Run
from fedcore.programs.survey import survey
from fedcore.programs.waiting import gather, idle


async def open_run(run: Run) -> None:
    if run.resumed:
        run.log("resumed", rounds=run.progress.rounds, expecting=list(run.attendance.excused))
        while run.attendance.excused:
            await idle(run)
    else:
        if run.attendance.is_surveying:
            run.prepare(await survey(run))
        await gather(run, run.attendance.online)
        while not await _settle_model(run):
            await gather(run, run.attendance.online)
    while run.port.virtual and not run.port.is_past(run.port.now()):  # devices that begin offline leave now
        await idle(run, run.port.now())
    run.start_clock()
    run.log("started", sites=len(run.attendance.online), rounds=run.progress.rounds)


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
