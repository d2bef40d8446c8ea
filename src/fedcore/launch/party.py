"""Taking part in vertical learning over the network, to train or to predict."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

from fedcore.client.choices import SiteChoices
from fedcore.client.memory import SiteMemory
from fedcore.client.redaction import for_the_server
from fedcore.data.loading import path_in
from fedcore.errors import BadData, FedcoreError, ProtocolError, Refused
from fedcore.identity.credentials import site_identity
from fedcore.launch.participation import site_folder
from fedcore.layout import PACKED, allocate_all, bytes_of
from fedcore.messages import Call, Failure, Goodbye, Refusal, Reply, Welcome
from fedcore.net.connection import Connection
from fedcore.net.dialling import Route, TurnedAway
from fedcore.net.loops import new_loop
from fedcore.net.redialling import stay_connected
from fedcore.tables import Reading, Table
from fedcore.text import summarise
from fedcore.vertical.member import Belongings, Member
from fedcore.vertical.party import Party
from fedcore.vertical.relay import MAIL, as_mail
from fedcore.wire.frames import mismatch

logger = logging.getLogger(__name__)

M = TypeVar("M", bound=Member)
SHORTEST_SECRET = 16
LIGHT_SECONDS = 0.02  # a step that takes less costs more to hand to a thread than it holds up a heartbeat


def read_own_table(file: str, reading: Reading, key: str) -> Table:
    from fedcore.tables.reading import read_table

    if (path := path_in(file)).is_dir():
        raise Refused(f"A party joins with one table, and {path} is a folder.")
    return read_table(path, replace(reading, expected=[key]))


def read_secret(path: Path | None) -> bytes:
    try:
        secret = path.read_bytes().strip() if path else b""
    except OSError as error:
        raise Refused(f"Cannot read --secret {path}: {error.strerror}.") from None
    if path and len(secret) < SHORTEST_SECRET:
        raise Refused(f"--secret {path} has under {SHORTEST_SECRET} characters, so it could be guessed.")
    return secret


def belongings(
    route: Route, table: Table, key: str, target: str | None = None, secret: bytes = b""
) -> Belongings:
    return Belongings(
        table=table, key=key, identity=site_identity(route.credentials()), target=target, secret=secret
    )


def training_party(
    route: Route, choices: SiteChoices, out: Path | None, own: Belongings, welcome: Welcome
) -> Party:
    folder = site_folder(out, route.site, welcome)
    return Party(choices.applied_to(welcome.job), welcome.run, own, SiteMemory(folder, "part"), folder)


class PartyLine(Generic[M]):
    """It answers each call in turn, and keeps nothing for a resend: a new connection begins a new session."""

    def __init__(self, route: Route, enter: Callable[[Welcome], M], seconds_per_row: float = 0) -> None:
        """In an experiment, the party is at least as slow as `seconds_per_row`."""
        self._route, self._enter, self._seconds_per_row = route, enter, seconds_per_row
        self._entered: tuple[Welcome, M] | None = None
        self._is_light: dict[str, bool] = {}

    def take_part(self, give_up: float | None = None) -> M:
        with asyncio.Runner(loop_factory=new_loop) as runner:
            runner.run(stay_connected(self._route, give_up, self._converse))
        assert self._entered
        return self._entered[1]

    async def _converse(self, connection: Connection) -> None:
        goodbye: Goodbye | None = Goodbye()
        try:
            while await self._next(connection):
                pass
        except OSError:
            goodbye = None
            raise
        except ProtocolError as error:
            raise FedcoreError(f"Left {self._route.address}, which broke the protocol: {error}.") from None
        except Exception as error:
            goodbye = Goodbye(error=for_the_server(error))
            raise
        finally:
            if goodbye:
                connection.send(goodbye)
            await connection.close(gently=goodbye is not None)

    async def _next(self, connection: Connection) -> bool:
        """Whether there is more to come."""
        message, specs = await connection.receive()
        if problem := mismatch(MAIL if isinstance(message, Call) else {}, specs):
            raise ProtocolError(problem)
        match message:
            case Refusal():
                raise TurnedAway(self._route.site, message)
            case Welcome() if not message.job.vertical:
                raise Refused("The server does not run vertical learning. Leave out --key.")
            case Welcome() if not self._entered or self._entered[0] != message:
                self._entered = message, await asyncio.to_thread(self._enter, message)
                logger.info("Joined %s as party %s.", self._route.address, self._route.site)
            case Call() if self._entered:
                mail = bytes_of((await connection.receive_into(allocate_all(specs)))[PACKED])
                if message.action == "end":
                    return False
                await self._answer(connection, message, partial(self._entered[1].answer, message, mail))
        return True

    async def _answer(
        self, connection: Connection, call: Call, work: Callable[[], tuple[bytes, float]]
    ) -> None:
        began = time.monotonic()
        try:
            mail, rows = work() if self._is_light.get(call.action) else await asyncio.to_thread(work)
        except BadData:  # this party's to mend, while the others wait
            raise
        except Exception as error:
            connection.send(Failure(task=call.id, reason=for_the_server(error)))
            raise error if isinstance(error, FedcoreError) else FedcoreError(summarise(error)) from error
        self._is_light[call.action] = (
            call.action in ("embed", "learn") and time.monotonic() - began < LIGHT_SECONDS
        )
        if (left := began + rows * self._seconds_per_row - time.monotonic()) > 0.001:
            await asyncio.sleep(left)
        connection.send(Reply(task=call.id), as_mail(mail))
        if call.action == "save" and self._entered:
            logger.info("round %d/%d", call.round, self._entered[0].job.rounds)
