"""The server's only work in vertical learning: calling parties in turn, and carrying their letters."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import msgpack
import torch
from pydantic import ConfigDict, TypeAdapter

from fedcore.errors import FedcoreError
from fedcore.layout import PACKED, Tensors, bytes_of
from fedcore.messages import Call, Failure, Goodbye, Reply, Welcome
from fedcore.programs.port import Connected, Disconnected, Port, PortEvent, Received
from fedcore.text import listing, natural_order, printable
from fedcore.vertical.post import Sealed
from fedcore.wire.frames import Specs, UpTo

MAIL: Specs = {PACKED: UpTo("uint8", (2**31 - 1,))}


class Ask(NamedTuple):
    party: int
    action: str
    terms: Sequence[Any] = ()
    told: Any = None  # the type of its answer


# A flow yields calls and gets their answers; or it yields a condition, and goes on once that holds.
Flow = Generator[Sequence[Ask] | Callable[[], bool], list[Any], None]


class Interrupted(Exception):
    """A party has gone, so the session is over."""


@dataclass
class _Waiting:
    flow: Flow
    answers: list[Any] = field(default_factory=list)
    missing: int = 0


def as_mail(data: bytes) -> Tensors:
    return {PACKED: torch.frombuffer(bytearray(data), dtype=torch.uint8)}


@cache
def _reader(told: Any) -> TypeAdapter[tuple[list[Sealed], Any]]:
    return TypeAdapter(tuple[list[Sealed], told], config=ConfigDict(allow_inf_nan=False))


class Relay:
    """A party has one call at a time. Its letters wait here, and go with its next."""

    def __init__(
        self, port: Port, log: Callable[..., None], welcome: Welcome, parties: Sequence[str]
    ) -> None:
        """`parties` is empty if the first to come will do."""
        self._port, self._log, self._welcome, self.parties = port, log, welcome, list(parties)
        self._online: set[str] = set()
        self._seen: set[str] = set(parties)
        self._ids = itertools.count(1)
        self.round = 1

    async def assemble(self, *, is_settled: bool) -> None:
        """Wait until all are here. Until the run `is_settled`, a party that has gone may be replaced."""
        self.parties = self.parties if is_settled else []
        while len(self._online) < self._welcome.job.clients:
            if event := await self._port.next_event(self._port.now() + 3600):
                self._attend(event)
        self.parties = self.parties or sorted(self._online, key=natural_order)
        self._places = {party: place for place, party in enumerate(self.parties)}
        self._queues = [deque[tuple[Ask, _Waiting, int]]() for _ in self.parties]
        self._calls: dict[int, int] = {}
        self._mail: list[list[Sealed]] = [[] for _ in self.parties]

    def _attend(self, event: PortEvent) -> bool:
        """Whether a party has gone."""
        match event:
            case Connected(party) if self.parties and party not in self.parties:
                self._port.refuse(party, f"the parties of this run are {listing(self.parties)}")
            case Connected(party):
                self._online.add(party)
                self._port.send(party, self._welcome)
                self._log("joined", site=party, examples=0, again=party in self._seen)
                self._seen.add(party)
            case Disconnected(party, reason) if party in self._online:
                self._log("dropped", site=party, reason=reason)
            case Received(party, Goodbye(error=error)) if party in self._online:
                self._log("left", site=party, reason=error or "it said goodbye", failed=error is not None)
            case _:
                return False
        if has_gone := not isinstance(event, Connected):
            self._online.remove(event.site)
        return has_gone

    async def ask(self, asks: Sequence[Ask]) -> list[Any]:
        answers: list[Any] = []

        def flow() -> Flow:
            answers.extend((yield asks))

        await self.run(flow())
        return answers

    async def run(self, *flows: Flow) -> None:
        """Side by side, to their ends. Raises Interrupted."""
        self._blocked: list[tuple[Callable[[], bool], Flow]] = []
        for flow in flows:
            self._advance(flow, None)
        self._unblock()
        while self._calls:
            event = await self._port.next_event(
                self._port.now() + (patience := 4 * self._welcome.job.patience)
            )
            if event is None and not self._port.virtual:
                busy = listing(self.parties[place] for place in self._calls)
                self._log("notice", text=f"Still waiting for party {busy}, after another {patience:g} s.")
            elif isinstance(event, Received) and isinstance(event.message, (Reply, Failure)):
                if self._calls.get(place := self._places.get(event.site, -1)) == event.message.task:
                    self._answered(place, event)
                    self._unblock()
            elif event and self._attend(event):
                raise Interrupted

    def _unblock(self) -> None:
        while ready := next((pair for pair in self._blocked if pair[0]()), None):
            self._blocked.remove(ready)
            self._advance(ready[1], [])

    def _advance(self, flow: Flow, answers: Any) -> None:
        try:
            while not (wanted := flow.send(answers)):
                answers = []
        except StopIteration:
            return
        if callable(wanted):
            return self._blocked.append((wanted, flow))
        waiting = _Waiting(flow, [None] * len(wanted), len(wanted))
        for number, ask in enumerate(wanted):
            self._queues[ask.party].append((ask, waiting, number))
            self._call(ask.party)

    def _call(self, place: int) -> None:
        if place not in self._calls and self._queues[place]:
            ask, party = self._queues[place][0][0], self.parties[place]
            call = Call(id=next(self._ids), action=ask.action, round=self.round)
            letters, self._mail[place], self._calls[place] = self._mail[place], [], call.id
            self._port.expect(party, call.id, MAIL)
            self._port.send(party, call, as_mail(msgpack.packb([letters, ask.terms])))

    def _answered(self, place: int, event: Received) -> None:
        ask, waiting, number = self._queues[place].popleft()
        if isinstance(event.message, Failure):
            raise FedcoreError(f"Party {event.site} cannot go on: {printable(event.message.reason)}")
        try:
            letters, told = _reader(ask.told).validate_python(
                msgpack.unpackb(bytes_of(event.tensors[PACKED]))
            )
            for recipient, sealed in letters:
                self._mail[recipient].append((place, sealed))
        except (ValueError, LookupError, msgpack.UnpackException):
            raise FedcoreError(f"Party {event.site}'s answer to '{ask.action}' is malformed.") from None
        del self._calls[place]
        waiting.answers[number], waiting.missing = told, waiting.missing - 1
        if not waiting.missing:
            self._advance(waiting.flow, waiting.answers)
        self._call(place)

    def dismiss(self, error: FedcoreError | None = None) -> None:
        for party in sorted(self._online):
            if error:
                self._port.refuse(party, f"the run has stopped. {error}")
            else:
                self._port.send(party, Call(id=0, action="end"), as_mail(b"0"))
