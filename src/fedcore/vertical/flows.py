"""The order of the calls in training. A round is one pass over the training rows for each stream."""

from collections.abc import Callable, Sequence

from fedcore.messages import Validation
from fedcore.vertical.opening import Setting
from fedcore.vertical.plan import VerticalPlan
from fedcore.vertical.relay import Ask, Flow, Relay
from fedcore.vertical.schedule import FILL, SNAPSHOT, VALIDATE

USUAL_STALENESS = 100


def embedded(holders: Sequence[int], parties: int, step: int) -> list[Ask]:
    return [
        Ask(party, "embed", (holder, step))
        for holder in holders
        for party in range(parties)
        if party != holder
    ]


class Flows:
    def __init__(
        self,
        relay: Relay,
        plan: VerticalPlan,
        setting: Setting,
        steps: list[int],
        close: Callable[[list[Validation], list[float], list[int]], None],
    ) -> None:
        """`steps` is how far each stream is. `close` hears of each round once all parties have saved it."""
        self._relay, self._plan, self._setting, self._close = relay, plan, setting, close
        self._holders, self._parties = setting.holders, len(relay.parties)
        self._steps, self._losses = list(steps), list[float]()

    async def train(self, rounds: int) -> None:
        """From the end of that round."""
        relay, method = self._relay, self._plan.method
        if method.is_cached or self._plan.codec:
            await relay.ask(embedded(self._holders, self._parties, FILL))
        if method.is_cached:
            return await self._at_their_own_pace(rounds)
        for relay.round in range(rounds + 1, self._plan.job.rounds + 1):
            if method.estimator == "svrg" or (method.estimator == "saga" and relay.round == 1):
                await relay.run(*(self._step(holder, SNAPSHOT) for holder in self._holders))
            merges = method.merges if len(self._holders) > 1 else 1
            for part in range(merges):
                await relay.run(*(self._stream(holder, part, merges) for holder in self._holders))
                for action in ("share", "merge") if len(self._holders) > 1 and not method.is_linear else ():
                    await relay.ask([Ask(holder, action) for holder in self._holders])
            await relay.run(self._closing(relay.round))

    def _step(self, holder: int, step: int) -> Flow:
        yield embedded([holder], self._parties, step)
        (loss,) = yield [Ask(holder, "learn", (holder, step), float)]
        self._losses.append(loss)

    def _stream(self, holder: int, part: int, parts: int) -> Flow:
        count = self._setting.steps[holder]
        for _ in range(count * part // parts, count * (part + 1) // parts):
            yield from self._step(holder, self._steps[holder])
            self._steps[holder] += 1

    def _closing(self, number: int) -> Flow:
        losses, self._losses, steps = self._losses, [], list(self._steps)
        yield embedded(self._holders, self._parties, VALIDATE)
        validations = yield [Ask(holder, "validate", (), Validation) for holder in self._holders]
        yield [Ask(party, "save", (number,)) for party in range(self._parties)]
        self._close(validations, losses, steps)

    async def _at_their_own_pace(self, rounds: int) -> None:
        """VAFL. A round is as many steps as in sync, whoever takes them, and closes as training goes on."""
        job, (holder,), relay = self._plan.job, self._holders, self._relay
        streams = [party for party in range(self._parties) if party != holder] or [holder]
        size = self._setting.steps[holder] * len(streams)
        limit = USUAL_STALENESS if job.max_staleness is None else job.max_staleness
        begun = done = rounds * size
        closed, began = rounds, dict[int, int]()  # the steps that were done when a party's own began
        total = job.rounds * size

        def may_begin() -> bool:
            """No embedding is to meet a head that has taken over `limit` steps since it was asked for."""
            is_within = begun - min(began.values(), default=begun) <= limit
            return begun >= total or (is_within and begun < (closed + 2) * size)

        def is_round_done() -> bool:
            return done >= (closed + 1) * size

        def stream(party: int) -> Flow:
            nonlocal begun, done
            while True:
                yield may_begin
                if begun >= total:
                    return
                relay.round, began[party], begun = begun // size + 1, done, begun + 1
                step = self._steps[party]
                yield [Ask(party, "embed", (party, step))] * (party != holder)
                (loss,) = yield [Ask(holder, "learn", (party, step), float)]
                self._losses.append(loss)
                self._steps[party], done = step + 1, done + 1
                del began[party]

        def closer() -> Flow:
            nonlocal closed
            while closed < job.rounds:
                yield is_round_done
                yield from self._closing(closed + 1)
                closed += 1

        await relay.run(closer(), *map(stream, streams))
