"""One admitted site's connection, as the server reads it."""

import math
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from cryptography import x509

from fedcore.errors import ProtocolError
from fedcore.messages import Failure, Findings, Goodbye, Ready, Reply, Working
from fedcore.net.connection import Connection
from fedcore.net.uploads import Uploads, discard
from fedcore.programs.port import PortEvent, Received
from fedcore.wire.frames import Specs, mismatch, total_bytes

# A site may send this many messages at once, this many a second, and two more for each task it is given.
BURST = 100
MESSAGES_PER_SECOND = 20
DISCARD_BYTES = 2**20  # beyond twice a proper upload, the most that we read only to throw it away


class Arrival(NamedTuple):
    peer: "Peer"
    event: PortEvent
    due_at: float = math.inf  # when a reply would have been whole, had the server not held it back
    credit: int = 0


class Peer:
    def __init__(
        self, site: str, certificate: x509.Certificate, connection: Connection, uploads: Uploads
    ) -> None:
        self.site, self.certificate, self.connection = site, certificate, connection
        self._uploads = uploads
        self._expected: tuple[int, Specs] | None = None
        self._largest = 0
        self._tokens, self._tokens_at = float(BURST), monotonic()
        self._ready = False
        self._working_at = monotonic()
        self._announced_at = math.inf  # of the upload under way
        self._held_back: float | None = 0.0  # for how long; None while it still is

    def expect(self, task: int, specs: Specs) -> None:
        self._expected = task, specs
        self._largest = max(self._largest, total_bytes(specs))
        self._tokens += 2

    def active_at(self) -> float:
        return monotonic() if self._held_back is None else max(self._working_at, self.connection.tensors_at)

    def is_owed_time(self, deadline: float) -> bool:
        """Whether its upload began in time, and would not be overdue had the server not held it back."""
        if self._announced_at > deadline:
            return False
        return self._held_back is None or monotonic() - self._held_back < deadline

    async def read_all(self, arrive: Callable[[Arrival], None]) -> None:
        """Returns on a goodbye. Otherwise raises what ended the connection."""
        while True:
            message, specs = await self.connection.receive()
            self._spend_token()
            if isinstance(message, Reply):
                await self._read_reply(message, specs, arrive)
            elif specs:
                raise ProtocolError("it sent tensors with a message that takes none")
            elif isinstance(message, Working):
                self._working_at = monotonic()
            elif isinstance(message, (Failure, Goodbye)) or (
                isinstance(message, (Findings, Ready)) and not self._ready
            ):
                self._ready |= isinstance(message, Ready)
                arrive(Arrival(self, Received(self.site, message, {}), monotonic()))
                if isinstance(message, Goodbye):
                    return
            elif message:
                raise ProtocolError(f"it sent a {type(message).__name__} message out of turn")

    def _spend_token(self) -> None:
        now = monotonic()
        self._tokens = min(BURST, self._tokens + (now - self._tokens_at) * MESSAGES_PER_SECOND) - 1
        self._tokens_at = now
        if self._tokens < 0:
            # Not a protocol error, which is final: a backlog after a stall of ours looks the same.
            raise ConnectionError(f"it sent more than {MESSAGES_PER_SECOND} unasked messages a second")

    async def _read_reply(self, reply: Reply, specs: Specs, arrive: Callable[[Arrival], None]) -> None:
        fault: str | None = "it was not asked for"
        if self._expected and self._expected[0] == reply.task:
            fault = mismatch({} if reply.withheld else self._expected[1], specs)
            self._expected = None
        if fault:
            arrive(
                Arrival(self, Received(self.site, reply, {}, f"its layout is wrong: {fault}"), monotonic())
            )
            if total_bytes(specs) > 2 * self._largest + DISCARD_BYTES:
                raise ProtocolError("it announced an upload far larger than the model")
            await discard(self.connection, specs)
            return
        self._announced_at, self._held_back = monotonic(), None
        credit = await self._uploads.credit.acquire(total_bytes(specs))
        self._working_at = monotonic()
        self._held_back = self._working_at - self._announced_at
        try:
            tensors = await self._uploads.receive(self.connection, specs, credit)
        finally:
            self._announced_at = math.inf
        arrive(Arrival(self, Received(self.site, reply, tensors), monotonic() - self._held_back, credit))
