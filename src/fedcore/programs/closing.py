"""After the last round: score the model at the sites, and leave each with a copy."""

from collections.abc import AsyncIterator

from torch import Tensor

from fedcore.messages import TaskKind
from fedcore.programs.dispatcher import Answer, Assignment
from fedcore.programs.run import Run
from fedcore.training.scores import classification_scores, consistent, sum_specs
from fedcore.wire.frames import Specs


async def evaluate(run: Run) -> None:
    """Only sums come back, so the pooled scores are those of all test rows taken together."""
    pooled: dict[str, Tensor] = {}
    shares_counted = set()
    if run.plan.schema:
        async for answer in _ask_everyone(run, "evaluate", sum_specs(run.plan.schema.classes)):
            site, sums = answer.site, answer.tensors
            if answer.fault or not consistent(sums, most_rows=site.examples):
                run.reject(site, answer.fault or "its evaluation counts are impossible")
                continue
            run.progress.site_scores[site.id] = classification_scores(sums)
            if site.share not in shares_counted:  # a site beyond --clients holds a copy of another's rows
                shares_counted.add(site.share)
                pooled = {name: tensor + pooled.get(name, 0) for name, tensor in sums.items()}
        if unscored := [s.id for s in run.roster.sites.values() if s.turns and s.share not in shares_counted]:
            run.log("unscored", sites=unscored)
    run.progress.scores = classification_scores(pooled)
    run.note_score(run.progress.scores["accuracy"])


async def deliver(run: Run) -> None:
    """A site's network thread says goodbye when it has the model, however busy the site is."""
    async for answer in _ask_everyone(run, "finish", {}):
        if answer.fault:
            run.reject(answer.site, answer.fault)


async def _ask_everyone(run: Run, kind: TaskKind, expect: Specs) -> AsyncIterator[Answer]:
    dispatcher, attendance = run.dispatcher, run.attendance
    answered: set[str] = set()

    def ask(site_id: str) -> None:
        # A site that was silent before gets one short chance: if it is only slow, it drops its training.
        silent = site_id in dispatcher.assignments and site_id not in dispatcher.awaited
        hurried = silent or kind == "finish"
        site = run.roster.sites[site_id]
        dispatcher.assign(
            Assignment(
                site=site,
                task=run.new_task(kind, site),
                weights=run.model.segments,
                expect=expect,
                patience=run.job.patience / (6 if hurried else 1),
                adaptive=not hurried,
            )
        )

    present = [*attendance.online, *attendance.excused]
    for site_id in dispatcher.assignments.keys() - set(present):
        dispatcher.withdraw(site_id)
    for site_id in present:
        ask(site_id)
    while dispatcher.awaited:
        joins = attendance.joins
        answer = await dispatcher.next_answer()
        if answer and answer.assignment:
            answered.add(answer.site.id)
        if answer:
            yield answer
        if attendance.joins > joins:
            for site_id in sorted(attendance.online.keys() - answered - dispatcher.assignments.keys()):
                ask(site_id)
