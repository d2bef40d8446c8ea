"""Secure sums of what ready sites hold: their updates, or their test sums."""

from collections.abc import AsyncIterator, Mapping
from functools import partial

import torch

from fedcore.aggregation import Update
from fedcore.errors import BadUpdate
from fedcore.layout import PACKED, Tensors
from fedcore.ledger.entries import Entry
from fedcore.messages import Advert, Step, Turn, Validation
from fedcore.programs.casting import Casting
from fedcore.programs.dispatcher import Answer, Assignment
from fedcore.programs.intake import LIGHT_WEIGHTS, Accepted
from fedcore.programs.run import Run
from fedcore.programs.scoreboard import Scoreboard
from fedcore.secure.masker import MOST_UNEVEN
from fedcore.secure.ring import Buffer, Ring
from fedcore.secure.summing import SecureSum, Total
from fedcore.secure.terms import Figures, ring_for_updates
from fedcore.selection import Question, Site
from fedcore.wire.frames import TensorSpec

HEADROOM = 256  # the next sum's range over what the last one needed
FASTEST_SHRINKING = 16


class SecureSums:
    def __init__(self, run: Run, casting: Casting) -> None:
        self._run, self._casting = run, casting
        self._offers: Mapping[str, Assignment] = {}
        self._entries: dict[str, Entry] = {}

    async def total(
        self,
        ring: Ring,
        adverts: Mapping[str, Advert],
        weights: Mapping[str, float] | None = None,
        bound: float = 1,
    ) -> Total:
        run = self._run
        compute = partial(run.port.compute, light=ring.size < LIGHT_WEIGHTS // 10)
        present = {site: advert for site, advert in adverts.items() if run.attendance.is_present(site)}
        occasion, ask = f"{run.progress.run}/{run.model.version}", partial(self._ask, ring)
        return await SecureSum(ring, present, run.job.fewest_updates, occasion, ask, compute).run(
            weights, bound
        )

    async def _ask(
        self, ring: Ring, steps: Mapping[str, Step]
    ) -> AsyncIterator[tuple[str, Turn, Buffer | None]]:
        run, upload = self._run, {PACKED: TensorSpec("uint8", (ring.nbytes,))}
        questions = [
            Question(run.roster.sites[site], "secure", {"step": step}, upload if step.phase == "mask" else {})
            for site, step in steps.items()
            if run.attendance.is_present(site)
        ]
        async for question, answer in self._casting.ask(questions):
            try:
                if answer.fault or answer.reply.withheld or not answer.reply.turn:
                    raise BadUpdate(answer.fault or "it left out its part of a secure sum")
                if question.expect:
                    await self._verify(answer)
            except BadUpdate as error:
                run.reject(answer.site, str(error))
            else:
                yield (
                    answer.site.id,
                    answer.reply.turn,
                    answer.tensors[PACKED].numpy() if question.expect else None,
                )

    async def _verify(self, answer: Answer) -> None:
        if (books := self._run.books) and (offer := self._offers.get(site := answer.site.id)):
            verify = partial(books.verified, site, offer.task, answer.reply, answer.tensors)
            self._entries[site] = await self._run.port.compute(verify)

    async def fold(self, offers: Mapping[str, Assignment], scoreboard: Scoreboard) -> list[Accepted]:
        """Give the aggregator the sum of the offered updates. Raises BadUpdate."""
        run, plan, model, self._offers = self._run, self._run.plan, self._run.model, offers
        ages = {site: model.version - offer.task.version for site, offer in offers.items()}
        discounts = {site: plan.discount(age) for site, age in ages.items()}
        least = max([1e-6, *discounts.values()]) / MOST_UNEVEN  # sites refuse what would single one out
        discounts = {site: max(least, discount) for site, discount in discounts.items()}
        rows = {site: plan.rows_of(offer.site, offer.site.examples) for site, offer in offers.items()}
        all_rows = sum(rows.values())
        weights = {site: discounts[site] * rows[site] / all_rows for site in offers}
        ring = ring_for_updates(model.layout, plan.codec.decoded_size(model.layout.trainable_size))
        bound = plan.noisy.bound if plan.noisy else run.progress.sum_range
        adverts = {site: offer.advert for site, offer in offers.items() if offer.advert}

        sites, values, sums = await self.total(ring, adverts, weights, bound)
        figures, summed_rows = Figures(*sums["figures"].tolist()), sum(rows[site] for site in sites)
        if plan.noisy:
            plan.noisy.add_sum(values, bound * all_rows, figures.balance)
        else:
            self._follow_range(figures.peak)
            delta = values.mul_(bound * all_rows / summed_rows).to(model.weights.trainable.dtype)
            buffers = self._buffers(sums["buffers"] / sum(weights[site] for site in sites))
            delta, statistics, counters = model.checked(delta, buffers)
            with plan.blame("aggregator"):
                plan.aggregator.add(
                    Update(
                        site="", delta=delta, statistics=statistics, counters=counters, examples=summed_rows
                    )
                )
        _record(figures, scoreboard)
        if run.books:
            for site in sites:
                run.books.add("update", **self._entries[site], weight=rows[site], discount=discounts[site])
        return [
            Accepted(o.site, o.task.id, ages[s], discounts[s], run.span_of(o), rows[s] / summed_rows)
            for s, o in ((site, offers[site]) for site in sites)
        ]

    def _follow_range(self, peak: float) -> None:
        """Nothing is clipped. If the sum may have wrapped round, it is not used."""
        progress, had = self._run.progress, self._run.progress.sum_range
        if peak > 0:
            progress.sum_range = min(1e38, max(HEADROOM * peak, had / FASTEST_SHRINKING, 1e-30))
        if not peak <= had:
            raise BadUpdate(f"the updates outgrew the secure sum's range of {had:.3g}, which is now wider")

    def _buffers(self, means: torch.Tensor) -> Tensors:
        model = self._run.model
        statistics, counters = means.split([len(model.weights.statistics), len(model.weights.counters)])
        return model.layout.narrow_role(statistics, "statistic") | model.layout.narrow_role(
            counters.round(), "counter"
        )


def _record(figures: Figures, scoreboard: Scoreboard) -> None:
    """As if one site had reported them."""
    pairs = {"loss": (figures.loss, figures.loss_rows), "accuracy": (figures.accuracy, figures.accuracy_rows)}
    metrics = {name: total / rows for name, (total, rows) in pairs.items() if rows > 0}
    site = Site("", 0, examples=int(max(figures.loss_rows, figures.accuracy_rows)), metrics=metrics)
    scoreboard.record(site, Validation(int(figures.validation_rows), figures.correct))
