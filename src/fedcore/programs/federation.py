"""Horizontal federated learning, from the first site's arrival to the summary."""

from typing import Any

from fedcore.layout import sha256
from fedcore.programs import closing
from fedcore.programs.coordinator import Coordinator
from fedcore.programs.intake import Hopeless
from fedcore.programs.opening import open_run
from fedcore.programs.run import Run
from fedcore.programs.secrecy import discreet_summary
from fedcore.programs.summary import make_summary


async def federate(run: Run) -> dict[str, Any]:
    try:
        return await _federate(run)
    finally:
        if run.books:
            run.books.close()


async def _federate(run: Run) -> dict[str, Any]:
    """Each step is durable before the next begins, so a crash repeats only the step that it hit.

    The caller saves the summary, which marks the run as finished. In a simulation, training that breaks
    down is a result, so the last good model is scored.
    """

    def save_model() -> str:
        state = run.state_dict()
        run.folder.save_model(state, run.preparation if run.plan.local.has_global else None)
        return sha256(state)

    stopped = None
    try:
        await open_run(run)
        await Coordinator(run).train()
    except Hopeless as error:
        stopped = str(error)
        if not run.port.virtual:
            run.stop(error)
            await run.port.compute(save_model)
            raise Hopeless(f"{error} The last good model is in {run.folder.path}.") from None
    finally:
        await run.saved()

    model_sha256 = await run.port.compute(save_model)
    if run.progress.scores is None:
        await closing.evaluate(run)
        if run.job.baseline and not stopped:
            await closing.compare(run)
        await run.save()
        await run.saved()
    if run.job.explain and not stopped:
        await closing.explain(run)
    if run.books:
        run.books.finish(run.model, model_sha256)
    await closing.deliver(run)
    run.log("finished", rounds=run.progress.rounds)
    summary = make_summary(run, model_sha256) | {"stopped": stopped}
    return discreet_summary(summary) if run.plan.hides_cohorts else summary
