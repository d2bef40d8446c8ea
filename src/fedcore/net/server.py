"""The port that runs a program over sockets, on the real clock."""

import asyncio
import math
import socket
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeVar

from cryptography import x509

from fedcore.errors import ProtocolError
from fedcore.identity.gate import Gate
from fedcore.layout import Tensors
from fedcore.messages import Message, Refusal, clipped
from fedcore.net.connection import Connection, Traffic
from fedcore.net.listener import Limits, Listener
from fedcore.net.peer import Arrival, Peer
from fedcore.net.tls_errors import describe
from fedcore.net.uploads import SpillFailed, Uploads
from fedcore.programs.port import Connected, Disconnected, PortEvent
from fedcore.wire.frames import Specs

T = TypeVar("T")

POLICE_SECONDS = 1.0
SHORTEST_WAIT = 0.002  # timers have a resolution of a millisecond; a shorter wait would spin


class SocketPort:
    virtual = False

    def __init__(self, gate: Gate, limits: Limits, spill_to: Path) -> None:
        self._gate = gate
        self._loop = asyncio.get_running_loop()
        self._traffic = Traffic()
        self._uploads = Uploads(spill_to)
        self._peers: dict[str, Peer] = {}
        # The program hears of a connection only when it reaches that event. Until then, what it sends is
        # meant for the site's old connection, and must not reach the new one ahead of the welcome.
        self._known: dict[str, Peer] = {}
        self._arrivals: deque[Arrival] = deque()
        self._arrived = asyncio.Event()
        self._credit_in_use = 0
        self._listener = Listener(gate, limits, self._traffic, self._serve, self._peers.__contains__)

    @asynccontextmanager
    async def listening(self, listening: socket.socket) -> AsyncIterator[None]:
        chores = [asyncio.create_task(c) for c in (self._listener.accept_all(listening), self._police())]
        try:
            yield
        finally:
            for chore in chores:
                chore.cancel()
            await asyncio.wait(chores)
            for peer in list(self._peers.values()):
                self._end(peer, "the server is stopping")
            await self._listener.dismiss_strangers()

    @property
    def bytes_up(self) -> int:
        return self._traffic.received

    @property
    def bytes_down(self) -> int:
        return self._traffic.sent

    def now(self) -> float:
        return time.monotonic()

    def send(self, site: str, message: Message, tensors: Tensors | None = None) -> None:
        if peer := self._live(site):
            peer.connection.send(message, tensors)

    def expect(self, site: str, task: int, specs: Specs) -> None:
        if peer := self._live(site):
            peer.expect(task, specs)

    def refuse(self, site: str, reason: str) -> None:
        if peer := self._live(site):
            self._end(peer, reason, refuse=True)

    def refuse_all(self, reason: str) -> None:
        for peer in list(self._peers.values()):
            self._end(peer, reason, refuse=True)

    def active_at(self, site: str) -> float:
        return self._known[site].active_at() if site in self._known else -math.inf

    def is_past(self, deadline: float) -> bool:
        return (
            self.now() >= deadline
            and not any(arrival.due_at <= deadline for arrival in self._arrivals)
            and not any(peer.is_owed_time(deadline) for peer in self._peers.values())
        )

    async def next_event(self, until: float) -> PortEvent | None:
        self._uploads.credit.release(self._credit_in_use)
        self._credit_in_use = 0
        if not self._arrivals:
            self._arrived.clear()
            wait = min(max(until - self.now(), SHORTEST_WAIT), 3600)
            timer = self._loop.call_later(wait, self._arrived.set)
            await self._arrived.wait()
            timer.cancel()
            if not self._arrivals:
                return None
        peer, event, _, self._credit_in_use = self._arrivals.popleft()
        if isinstance(event, Connected):
            self._known[peer.site] = peer
        elif isinstance(event, Disconnected):
            del self._known[peer.site]
        return event

    def compute(self, work: Callable[[], T], *, light: bool = False) -> Awaitable[T]:
        if not light:
            return self._loop.run_in_executor(None, work)
        done = self._loop.create_future()
        done.set_result(work())
        return done

    def _live(self, site: str) -> Peer | None:
        peer = self._known.get(site)
        return peer if self._peers.get(site) is peer else None

    async def _serve(self, site: str, certificate: x509.Certificate, connection: Connection) -> None:
        if older := self._peers.get(site):
            self._end(older, "the same id has joined again, from another process", refuse=True)
        peer = self._peers[site] = Peer(site, certificate, connection, self._uploads)
        self._arrive(Arrival(peer, Connected(site)))
        try:
            await peer.read_all(self._arrive)
        except ProtocolError as error:
            self._end(peer, str(error), refuse=True)
        except MemoryError:
            self._end(peer, "its model does not fit in the server's memory", refuse=True)
        except (OSError, SpillFailed) as error:
            self._end(peer, describe(error))
        finally:
            self._end(peer, "it said goodbye")

    def _arrive(self, arrival: Arrival) -> None:
        if self._peers.get(arrival.peer.site) is arrival.peer:
            self._arrivals.append(arrival)
            self._arrived.set()
        else:
            self._uploads.credit.release(arrival.credit)

    def _end(self, peer: Peer, reason: str, *, refuse: bool = False, for_good: bool = False) -> None:
        if self._peers.get(peer.site) is peer:
            self._arrive(Arrival(peer, Disconnected(peer.site, reason, for_good)))
            del self._peers[peer.site]
            if refuse:
                peer.connection.send(Refusal(reason=clipped(reason), revoked=for_good))
            peer.connection.stream.interrupt(ConnectionError(reason))

    async def _police(self) -> None:
        """Revocation and expiry apply to open connections too."""
        while True:
            await asyncio.sleep(POLICE_SECONDS)
            self._gate.refresh()
            for peer in list(self._peers.values()):
                if problem := self._gate.objection(peer.site, peer.certificate):
                    # With an expired certificate it may be back in a moment, renewed.
                    revoked = self._gate.is_revoked(peer.site, peer.certificate)
                    self._end(peer, problem, refuse=revoked, for_good=revoked)
