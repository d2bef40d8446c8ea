"""A site's line to the server. It lives on a background thread, so training never holds up a heartbeat.

It reconnects by itself, and keeps the site's last answer until the server moves on.
"""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass

from fedcore.errors import FedcoreError, ProtocolError, Refused
from fedcore.layout import PACKED, Layout, Tensors, allocate_all, specs_of
from fedcore.messages import (
    WITHOUT_WEIGHTS,
    Failure,
    Findings,
    Frozen,
    Goodbye,
    Message,
    Ready,
    Refusal,
    Rejection,
    Remind,
    Reply,
    Task,
    Welcome,
    Working,
)
from fedcore.net.connection import LINGER_SECONDS, Connection
from fedcore.net.dialling import Route, TurnedAway
from fedcore.net.loops import background_loop
from fedcore.net.redialling import stay_connected
from fedcore.text import printable
from fedcore.wire.frames import Specs, mismatch

logger = logging.getLogger(__name__)


@dataclass
class Readiness:
    """What the site has made ready in answer to a welcome."""

    welcome: Welcome
    ready: Ready
    layout: Layout
    changes: Callable[[], int]  # differs between calls while training advances


class Link:
    """The public methods are for the site's own thread. Everything else runs on the network's."""

    def __init__(self, route: Route, give_up: float | None = None) -> None:
        self.route = route
        self._give_up = give_up
        # One of each type at most, so that a server cannot fill our memory.
        self._mail: dict[type, tuple[Message, Tensors] | Exception] = {}
        self._mail_came = threading.Condition()
        self._connection: Connection | None = None
        self._welcome: Welcome | None = None  # on this connection
        self._prepared: Readiness | None = None
        self._holding: int | None = None
        self._wanted = False  # whether this connection has asked for the task that we hold
        self._answer: tuple[Reply | Failure, Tensors] | None = None
        self._goodbye: Goodbye | None = None
        self._loop = background_loop()
        self._task: asyncio.Task[None] | None = None
        self._ended = asyncio.run_coroutine_threadsafe(self._run(), self._loop)

    def receive(self) -> tuple[Message, Tensors]:
        """Wait for a Welcome, Frozen or Task. Raises what ended the link."""
        with self._mail_came:
            self._mail_came.wait_for(lambda: self._mail)
            mail = self._mail.pop(next(iter(self._mail)))
        if isinstance(mail, Exception):
            raise mail
        return mail

    def has_mail(self) -> bool:
        """Whether the server has moved on, so that the task in hand is of no more use."""
        return bool(self._mail)

    def wait_for_mail(self, seconds: float) -> None:
        with self._mail_came:
            self._mail_came.wait_for(lambda: self._mail, seconds)

    def ready(self, prepared: Readiness) -> None:
        self._loop.call_soon_threadsafe(self._set_prepared, prepared)

    def tell(self, welcome: Welcome, findings: Findings) -> None:
        self._loop.call_soon_threadsafe(self._send_findings, welcome, findings)

    def answer(self, message: Reply | Failure, tensors: Tensors) -> None:
        self._loop.call_soon_threadsafe(self._set_answer, message, tensors)

    def close(self, error: str | None = None) -> None:
        self._loop.call_soon_threadsafe(self._leave, Goodbye(error=error))
        wait([self._ended], timeout=3 * LINGER_SECONDS)

    def _post(self, mail: tuple[Message, Tensors] | Exception) -> None:
        kind = Exception if isinstance(mail, Exception) else type(mail[0])
        with self._mail_came:
            if kind is Welcome:
                self._mail.clear()
            self._mail.pop(kind, None)
            self._mail[kind] = mail
            self._mail_came.notify()

    def _leave(self, goodbye: Goodbye) -> None:
        if not self._goodbye:
            self._goodbye = goodbye
            if self._task:
                self._task.cancel()

    def _send_findings(self, welcome: Welcome, findings: Findings) -> None:
        if self._connection and self._welcome is welcome:  # a new connection asks again
            self._connection.send(findings)

    def _set_prepared(self, prepared: Readiness) -> None:
        self._prepared, self._holding, self._answer = prepared, None, None
        self._say_ready()

    def _say_ready(self) -> bool:
        prepared, welcome = self._prepared, self._welcome
        if not (self._connection and prepared and welcome):
            return False
        if not prepared.welcome.asks_the_same_as(welcome):
            return False
        self._connection.send(prepared.ready.model_copy(update={"holding": self._holding}))
        return True

    def _set_answer(self, message: Reply | Failure, tensors: Tensors) -> None:
        if message.task == self._holding:
            self._answer = message, tensors
            self._send_answer()

    def _send_answer(self) -> None:
        if self._connection and self._answer and self._wanted:
            self._connection.send(*self._answer)
            self._wanted = False

    async def _run(self) -> None:
        self._task = asyncio.current_task()
        try:
            if not self._goodbye:
                await stay_connected(self.route, self._give_up, self._converse)
        except ProtocolError as error:
            self._post(
                FedcoreError(f"Left {self.route.address}, which broke the protocol: {printable(str(error))}.")
            )
        except Exception as error:
            self._post(error)
        except asyncio.CancelledError:
            pass

    async def _converse(self, connection: Connection) -> None:
        self._connection = connection
        reporter = None
        try:
            while not self._goodbye:
                message, specs = await connection.receive()
                if isinstance(message, Welcome) and message.job.vertical:
                    raise Refused(
                        "The server runs vertical learning. Use `fedcore join --data FILE --key COLUMN`."
                    )
                is_settled = self._welcome and not self._welcome.question
                if isinstance(message, Welcome) and not is_settled and not specs:
                    self._welcome = message
                    reporter = reporter or asyncio.create_task(
                        self._report_progress(connection, max(message.job.patience / 15, 0.2))
                    )
                    if not self._say_ready():
                        self._post((message, {}))
                elif message:
                    await self._handle(connection, message, specs)
        finally:
            self._connection, self._welcome, self._wanted = None, None, False
            if reporter:
                reporter.cancel()
            if self._goodbye:
                connection.send(self._goodbye)
            await connection.close(gently=self._goodbye is not None)

    async def _handle(self, connection: Connection, message: Message, specs: Specs) -> None:
        prepared = self._prepared
        if problem := mismatch(_tensors_due(message, prepared, PACKED in specs), specs):
            raise ProtocolError(f"its tensors do not fit this site's model: {problem}")
        match message:
            case Refusal():
                raise TurnedAway(self.route.site, message)
            case Rejection(reason=reason):
                logger.warning("The server rejected site %s's reply: %s.", self.route.site, printable(reason))
            case Remind(task=task) if task == self._holding:
                self._wanted = True
                self._send_answer()
            case Frozen(digest=digest) if prepared:
                self._post((message, await connection.receive_into(allocate_all(specs))))
                prepared.ready = prepared.ready.model_copy(update={"frozen_digest": digest})
            case Task() if prepared:
                # The last answer's memory is free again: a new task means that the server is done with it.
                spare = self._answer[1] if self._answer else {}
                self._holding, self._answer = None, None
                weights = await connection.receive_into(
                    spare if list(specs_of(spare).items()) == list(specs.items()) else allocate_all(specs)
                )
                self._holding, self._wanted = message.id, True
                self._post((message, weights))
                if message.kind == "finish":
                    self._goodbye = Goodbye()
            case _:
                raise ProtocolError(f"it sent a {type(message).__name__} message out of turn")

    async def _report_progress(self, connection: Connection, seconds: float) -> None:
        """Lets the server tell a slow site from a hung one, which sends heartbeats just the same."""
        before = None
        while True:
            await asyncio.sleep(seconds)
            now = connection.tensors_at, self._prepared and self._prepared.changes()
            if now != before and not self._answer:
                connection.send(Working())
            before = now


def _tensors_due(message: Message, prepared: Readiness | None, is_packed: bool) -> Specs:
    """The site's own model decides what it will allocate, never the server's word."""
    if prepared and isinstance(message, Frozen):
        return prepared.layout.frozen
    if prepared and isinstance(message, Task) and message.kind not in WITHOUT_WEIGHTS:
        layout = prepared.layout
        return layout.packed(layout.trainable_bytes) if is_packed else layout.moving
    return {}
