"""After the last round: score and explain the model at the sites, and leave each with a copy."""

import math
from collections.abc import AsyncIterator, Container

from torch import Tensor

from fedcore.attacks import attack_of
from fedcore.defaults import sites_bring_their_own
from fedcore.errors import BadUpdate
from fedcore.explain.pooling import Pool
from fedcore.explain.sums import explanation_specs
from fedcore.layout import Tensors
from fedcore.messages import Advert, TaskKind
from fedcore.privacy import Record, promise_of
from fedcore.privacy.tally import Tally
from fedcore.programs.casting import Casting
from fedcore.programs.dispatcher import Answer
from fedcore.programs.origin import Origin
from fedcore.programs.roster import most_held_out
from fedcore.programs.run import Run
from fedcore.programs.secure_sums import SecureSums
from fedcore.randomness import generator
from fedcore.secure.ring import Ring
from fedcore.selection import Site
from fedcore.text import natural_order
from fedcore.training.objectives import Objective, objective_for
from fedcore.wire.frames import Specs

MOST_SAMPLED = 100


async def evaluate(run: Run) -> None:
    """Only sums come back, so the pooled scores are those of all test rows taken together."""
    run.progress.scores, promise = {}, None if run.plan.is_experiment else promise_of(run.job)
    if not run.preparation or (promise and not isinstance(promise, Record)):
        return
    objective, attack = objective_for(run.preparation.target), attack_of(run.job)
    scoring = Tally(objective) if promise else objective
    gather = _summed_securely if run.job.secure_aggregation else _summed
    pooled, counted = await gather(run, scoring, {**scoring.specs, **attack.specs})
    trained = (site for site in run.roster.sites.values() if site.turns and not run.plan.hides_cohorts)
    if unscored := [site.id for site in trained if _rows_of(site, run) not in counted]:
        run.log("unscored", sites=unscored)
    if pooled and scoring.rows_in(pooled):
        run.progress.scores, run.progress.details = scoring.scores(pooled), scoring.details(pooled)
        run.progress.details |= attack.scores(pooled)
    elif counted:
        run.log("warning", text="There is no test score: a site needs ten rows to set one aside for testing.")
    run.note_score(run.progress.scores.get(objective.score), run.progress.rounds)


async def _summed(run: Run, scoring: Objective | Tally, specs: Specs) -> tuple[Tensors, set[object]]:
    pooled: dict[str, Tensor] = {}
    counted = set()
    most_rows = most_held_out(sum(site.examples for site in run.roster.sites.values()))
    async for answer in _ask_everyone(run, "evaluate", run.transfer.sums_specs(specs)):
        site = answer.site
        try:
            answer.require_whole()
            rows = scoring.rows_in(sums := run.transfer.unpack_sums(answer.tensors, specs))
            most = math.inf if run.job.dp else most_held_out(site.examples) if site.turns else most_rows
            if rows is None or rows > most:
                raise BadUpdate("its evaluation counts are impossible")
        except BadUpdate as error:
            run.reject(site, str(error))
            continue
        run.progress.site_scores[site.id] = scoring.scores(sums) if rows else {}
        if _rows_of(site, run) not in counted:
            counted.add(_rows_of(site, run))
            pooled = {name: tensor + pooled.get(name, 0) for name, tensor in sums.items()}
    return pooled, counted


async def _summed_securely(run: Run, _: Objective | Tally, specs: Specs) -> tuple[Tensors, set[object]]:
    by_rows: dict[object, Advert] = {}
    async for answer in _ask_everyone(run, "evaluate", {}):
        try:
            if answer.fault:
                raise BadUpdate(answer.fault)
            by_rows.setdefault(_rows_of(answer.site, run), run.advert_of(answer.site.id, answer.reply.turn))
        except BadUpdate as error:
            run.reject(answer.site, str(error))
    try:
        adverts = {advert.site: advert for advert in by_rows.values()}
        sites, _values, sums = await SecureSums(run, Casting(run)).total(Ring(0, specs), adverts)
    except BadUpdate as error:
        run.log("warning", text=f"There is no test score: {error}.")
        return {}, set()
    return sums, {_rows_of(run.roster.sites[site], run) for site in sites}


def _rows_of(site: Site, run: Run) -> object:
    """On a shared set, a site beyond --clients holds a copy of another's rows."""
    return site.id if sites_bring_their_own(run.job.data) else site.share


async def compare(run: Run) -> None:
    """Each site scores the global model, and one that it trains alone. A simulation asks a sample."""
    assert run.preparation
    plan, scores = run.plan, run.progress.site_scores
    among = _sample(run, "compare") if run.port.virtual else set(scores)
    among = {site for site in among if scores.get(site, {}).get(run.score_name) is not None}
    is_personal = plan.local.is_personal or plan.aggregator.tailors
    for site in among:
        scores[site]["personal" if is_personal else "global"] = scores[site][run.score_name]
    run.log("comparing", sites=len(among))

    async def ask(kind: TaskKind, key: str, weights: Tensors | None = None) -> None:
        async for answer in _ask_everyone(run, kind, {}, among, weights):
            if answer.fault or (score := answer.reply.finite_metrics().get("score", 0)) > 1:
                run.reject(answer.site, answer.fault or "its score is impossible")
            elif answer.site.id in among and "score" in answer.reply.finite_metrics():
                scores[answer.site.id][key] = score

    if is_personal and plan.local.has_global:
        await ask("global", "global")
    (origin := Origin.of(run.job)).build(run.job, run.preparation, plan.local)
    initial = origin.take_initial() or {}
    await ask("alone", "local_only", {name: initial[name] for name in run.model.segments})


def _sample(run: Run, purpose: str) -> set[str]:
    """Of the sites that are here, with no rows twice."""
    present = (site for site in run.roster.sites.values() if run.attendance.is_present(site.id))
    ids = sorted({_rows_of(site, run): site.id for site in present}.values(), key=natural_order)
    return {ids[place] for place in generator(run.job.seed, purpose).permutation(len(ids))[:MOST_SAMPLED]}


async def explain(run: Run) -> None:
    """Among very many sites a sample stands for all, since each takes a second or so."""
    assert run.preparation
    asked = _sample(run, "explain")
    run.log("explaining", sites=len(asked))
    pool = Pool(run.preparation)
    answers = _ask_everyone(run, "explain", explanation_specs(run.preparation), asked)
    for answer in sorted(
        [answer async for answer in answers], key=lambda answer: natural_order(answer.site.id)
    ):
        try:
            answer.require_whole()
            pool.add(answer.site.id, answer.site.examples, answer.tensors)
        except BadUpdate as error:
            run.reject(answer.site, str(error))
    if not (found := pool.result()):
        return run.log("warning", text="There is no explanation: no site with ten training rows gave one.")
    run.folder.save_explanation(found)
    ranked = sorted(zip(found["features"], found["importance"], strict=True), key=lambda pair: -pair[1])
    run.progress.details |= {"importance": dict(ranked), "shap_lime_agreement": found["lime"]}


async def deliver(run: Run) -> None:
    """A site's network thread says goodbye when it has the model, however busy the site is."""
    async for answer in _ask_everyone(run, "finish", {}):
        if answer.fault:
            run.reject(answer.site, answer.fault)


async def _ask_everyone(
    run: Run,
    kind: TaskKind,
    expect: Specs,
    among: Container[str] | None = None,
    weights: Tensors | None = None,
) -> AsyncIterator[Answer]:
    dispatcher, attendance = run.dispatcher, run.attendance
    answered: set[str] = set()
    among = run.roster.sites if among is None else among

    def ask(site_id: str) -> None:
        if site_id not in among:
            return
        # A site that was silent before gets one short chance: if it is only slow, it drops its training.
        silent = site_id in dispatcher.assignments and site_id not in dispatcher.awaited
        hurried = silent or kind == "finish"
        assignment = run.assignment(
            kind, run.roster.sites[site_id], expect, run.job.patience / (6 if hurried else 1)
        )
        assignment.weights, assignment.adaptive = weights or assignment.weights, not hurried
        dispatcher.assign(assignment)

    present = [*attendance.online, *attendance.excused]
    for site_id in dispatcher.assignments.keys() - set(present):
        dispatcher.withdraw(site_id)
    for site_id in present:
        ask(site_id)
    while dispatcher.awaited:
        attendance.latest = None
        answer = await dispatcher.next_answer()
        if answer and answer.assignment:
            answered.add(answer.site.id)
        if answer:
            yield answer
        if (joined := attendance.latest) and joined not in answered and joined not in dispatcher.assignments:
            ask(joined)
