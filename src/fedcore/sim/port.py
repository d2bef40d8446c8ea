"""The port that runs a program on a virtual clock."""

import math
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, Generic, Protocol, TypeVar

from fedcore.errors import FedcoreError
from fedcore.layout import Tensors, specs_of
from fedcore.messages import Message
from fedcore.programs.port import PortEvent
from fedcore.sim.clock import Clock
from fedcore.wire.encoder import encoded_size
from fedcore.wire.frames import Record, Specs

T = TypeVar("T")

MOST_IDLE_TIMERS = 1000  # with nothing planned, only the server's own timers can still run out


class Sites(Protocol):
    def receive(self, site: str, message: Message, tensors: Tensors, size: int) -> None: ...

    def refused(self, site: str, reason: str) -> None: ...


def size_of(message: Message, tensors: Tensors) -> int:
    return encoded_size(Record(message.fields(), specs_of(tensors)))


class VirtualPort:
    """The server's own computing takes no time on it."""

    virtual = True

    def __init__(self) -> None:
        self.clock = Clock()
        self.sites: Sites
        self.bytes_up = self.bytes_down = 0
        self.arrived: deque[PortEvent] = deque()
        self._idle_timers = 0

    def now(self) -> float:
        return self.clock.now

    def send(self, site: str, message: Message, tensors: Tensors | None = None) -> None:
        size = size_of(message, tensors or {})
        self.bytes_down += size
        self.sites.receive(site, message, tensors or {}, size)

    def expect(self, site: str, task: int, specs: Specs) -> None:
        pass

    def refuse(self, site: str, reason: str) -> None:
        self.sites.refused(site, reason)

    def active_at(self, site: str) -> float:
        return self.clock.now

    def is_past(self, deadline: float) -> bool:
        return self.clock.now >= deadline and not self.arrived and not self.clock.has_anything_by(deadline)

    async def next_event(self, until: float) -> PortEvent | None:
        while not self.arrived and self.clock.has_anything_by(until):
            self.clock.advance()
        if self.arrived:
            self._idle_timers = 0
            return self.arrived.popleft()
        self._idle_timers += self.clock.is_empty
        if (
            math.isinf(until)
            or self._idle_timers > MOST_IDLE_TIMERS
            or (self.clock.is_empty and until > 1e15)
        ):
            raise FedcoreError("Too few devices will ever be online again to go on. Lengthen the --trace.")
        self.clock.now = max(self.clock.now, until)
        return None

    def compute(self, work: Callable[[], T], *, light: bool = False) -> Awaitable[T]:
        return _Done(work())


class _Done(Generic[T]):
    def __init__(self, value: T) -> None:
        self._value = value

    def __await__(self) -> Generator[Any, None, T]:
        yield from ()
        return self._value


def run_to_end(program: Coroutine[Any, Any, T]) -> T:
    """Nothing on this port ever waits, so it needs no event loop, and works inside a notebook's."""
    try:
        program.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("a program waited for something other than its port")
