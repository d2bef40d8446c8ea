"""All that a program can do to the outside world."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol, TypeVar

from fedcore.layout import Tensors
from fedcore.messages import Message
from fedcore.wire.frames import Specs

T = TypeVar("T")


class Connected(NamedTuple):
    site: str


class Disconnected(NamedTuple):
    site: str
    reason: str
    for_good: bool = False  # its certificate is no longer accepted


class Received(NamedTuple):
    """A whole message. If its tensors were not those expected, they were dropped and `fault` says why."""

    site: str
    message: Message
    tensors: Tensors
    fault: str | None = None


PortEvent = Connected | Disconnected | Received


class Port(Protocol):
    # On a virtual clock no site hangs, and there are no checkpoints: running again gives the same result.
    virtual: bool

    @property
    def bytes_up(self) -> int: ...

    @property
    def bytes_down(self) -> int: ...

    def now(self) -> float:
        """Seconds on this port's clock."""

    def send(self, site: str, message: Message, tensors: Tensors | None = None) -> None:
        """Queue a message. The tensors must never change afterwards."""

    def expect(self, site: str, task: int, specs: Specs) -> None:
        """Allow one reply to `task` with exactly these tensors."""

    def refuse(self, site: str, reason: str) -> None:
        """Tell a site why it cannot take part, and hang up."""

    def active_at(self, site: str) -> float:
        """When the site last showed progress, as opposed to mere life."""

    def is_past(self, deadline: float) -> bool:
        """Whether the deadline has passed, and every reply that was on time has been handed over."""

    async def next_event(self, until: float) -> PortEvent | None:
        """The next event, or None at `until`. Asking frees the memory credit of the event before."""

    def compute(self, work: Callable[[], T], *, light: bool = False) -> Awaitable[T]:
        """Start `work` now, without holding up the network. Light work takes under a few milliseconds."""
