"""The server's door: accepting connections, and finding out who is there."""

import asyncio
import logging
import socket
import ssl
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from cryptography import x509

from fedcore.errors import FedcoreError, ProtocolError, Refused
from fedcore.identity.certificates import site_of
from fedcore.identity.gate import Gate
from fedcore.identity.names import Address, site_id
from fedcore.messages import PROTOCOL, Admitted, Hello, Refusal, clipped
from fedcore.net.connection import LINGER_SECONDS, Connection, Traffic
from fedcore.net.stream import Stream
from fedcore.net.tls_errors import describe, explain_to_operator

logger = logging.getLogger(__name__)

COMPLAINT_SECONDS = 10
SPARE_FILES = 200  # for checkpoints, the log and Python itself


@dataclass(frozen=True)
class Limits:
    idle_seconds: float = 60.0
    handshake_seconds: float = 20.0
    strangers: int = 1_000  # connections that have not yet shown a good certificate
    sites: int = 10_000


def bind(address: Address) -> socket.socket:
    try:
        family, *_, where = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        listening = socket.create_server(where, family=family, backlog=4096)
    except OSError as error:
        raise Refused(
            f"Cannot listen on {address}: {describe(error).partition(' (while')[0]}. Choose another --port, "
            "or a --host that is this machine's (0.0.0.0 means all of its addresses)."
        ) from None
    listening.setblocking(False)
    return listening


def allow_open_files(wanted: int) -> int:
    """Raise the process's limit, which is often 1,024, as far as allowed. Returns the limit."""
    if sys.platform == "win32":
        return 500  # select() takes no more
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return wanted


class Listener:
    """Calls `serve` with each site that may come in. `serve` owns the connection until it returns."""

    def __init__(
        self,
        gate: Gate,
        limits: Limits,
        traffic: Traffic,
        serve: Callable[[str, x509.Certificate, Connection], Awaitable[None]],
        is_connected: Callable[[str], bool],
    ) -> None:
        self._gate, self._limits, self._traffic = gate, limits, traffic
        self._serve, self._is_connected = serve, is_connected
        files = allow_open_files(limits.sites + 2 * limits.strangers + SPARE_FILES) - SPARE_FILES
        self._most_strangers = min(limits.strangers, files // 4)
        self._most_sites = min(limits.sites, files - 2 * self._most_strangers)
        self._sites = 0
        self._strangers: dict[asyncio.Task[None], None] = {}  # oldest first
        self._complained: dict[str, float] = {}
        self.tasks: set[asyncio.Task[None]] = set()

    async def accept_all(self, listening: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                raw, peer = await loop.sock_accept(listening)
                self._gate.refresh()
                stream = Stream(raw, self._gate.credentials.context)
            except OSError as error:
                if not isinstance(error, (ConnectionError, ssl.SSLError)):
                    self._complain("a new", describe(error))
                    await asyncio.sleep(0.1)
                continue
            if len(self._strangers) >= self._most_strangers:
                # Dropping the oldest, not the newest, keeps idle connections from locking the sites out.
                oldest = next(iter(self._strangers))
                del self._strangers[oldest]
                oldest.cancel()
            task = asyncio.create_task(self._attend(stream, f"{peer[0]}'s"))
            self._strangers[task] = None
            self.tasks.add(task)
            task.add_done_callback(self.tasks.discard)
            await asyncio.sleep(0)

    async def dismiss_strangers(self) -> None:
        for task in self._strangers:
            task.cancel()
        await asyncio.gather(*self.tasks, return_exceptions=True)

    async def _attend(self, stream: Stream, whose: str) -> None:
        task = asyncio.current_task()
        assert task
        try:
            if not await self._shake_hands(stream, whose):
                return
            connection, gently = Connection(stream, self._traffic), False
            try:
                gently = await self._admit(connection, task, whose)
            finally:
                await connection.close(gently=gently)
        finally:
            self._strangers.pop(task, None)

    async def _shake_hands(self, stream: Stream, whose: str) -> bool:
        linger = 0.0
        try:
            async with asyncio.timeout(self._limits.handshake_seconds):
                await stream.handshake()
            return True
        except (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError):
            pass  # a port scan or a health check
        except ssl.SSLError as error:
            self._complain(whose, explain_to_operator(error))
            linger = LINGER_SECONDS
        except OSError:
            pass
        except asyncio.CancelledError:
            await stream.close()
            raise
        await stream.close(linger)
        return False

    async def _admit(self, connection: Connection, task: "asyncio.Task[None]", whose: str) -> bool:
        """Returns whether there may be last words to flush."""
        try:
            certificate = connection.stream.peer_certificate()
            site = site_of(certificate)
            whose = f"site {site}'s"
            if problem := self._gate.objection(site, certificate):
                raise Refused(problem)
            async with asyncio.timeout(self._limits.handshake_seconds):
                hello = _checked_hello(site, (await connection.receive())[0])
            if self._sites >= self._most_sites and not self._is_connected(site):
                raise Refused(
                    f"the server is at its limit of {self._most_sites:,} sites (see also ulimit -n)"
                )
        except (FedcoreError, ValueError) as error:
            self._complain(whose, str(error))
            connection.send(Refusal(reason=clipped(str(error))))
            return True
        except OSError:
            return False
        connection.send(Admitted(idle_seconds=self._limits.idle_seconds))
        if hello.check_only:
            logger.info("Site %s checked its connection.", site)
            return True
        self._strangers.pop(task, None)
        connection.keep_alive(self._limits.idle_seconds, peer_always_reads=True)
        self._sites += 1
        try:
            await self._serve(site, certificate, connection)
        finally:
            self._sites -= 1
        return True

    def _complain(self, whose: str, reason: str) -> None:
        """Strangers must not be able to flood the log."""
        now = asyncio.get_running_loop().time()
        self._complained = {key: t for key, t in self._complained.items() if now - t < COMPLAINT_SECONDS}
        if whose + reason not in self._complained and len(self._complained) < 20:
            self._complained[whose + reason] = now
            logger.warning("Refused %s connection: %s.", whose, reason.rstrip("."))


def _checked_hello(site: str, message: object) -> Hello:
    if not isinstance(message, Hello):
        raise ProtocolError("its first message was not a hello")
    if message.protocol != PROTOCOL:
        raise ProtocolError(
            f"it speaks protocol {message.protocol} and the server speaks {PROTOCOL}; "
            "install the same release of fedcore on both"
        )
    if site_id(message.site) != site:
        raise ProtocolError(
            f"it calls itself site {message.site}, but its certificate is that of site {site}"
        )
    return message
