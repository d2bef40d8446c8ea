"""Keeping a site connected, through outages and the renewal of its certificate."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable

from fedcore.errors import FedcoreError, Refused
from fedcore.net.connection import Connection
from fedcore.net.dialling import Distrust, Route, TurnedAway, dial
from fedcore.net.tls_errors import describe

logger = logging.getLogger(__name__)

FIRST_RETRY_SECONDS = 0.1
LONGEST_RETRY_SECONDS = 4.0
REPEAT_NOTICE_SECONDS = 600


async def stay_connected(
    route: Route, give_up: float | None, converse: Callable[[Connection], Awaitable[None]]
) -> None:
    """Until `converse` returns, or raises anything but an OSError."""
    delay, lost_at, said_at, said, admitted_before = FIRST_RETRY_SECONDS, time.monotonic(), 0.0, "", False
    while True:
        credentials = None
        try:
            credentials = route.credentials()
            connection = await dial(route, credentials)
            admitted_before, connected_at, said = True, time.monotonic(), ""
            try:
                return await converse(connection)
            except Refused as error:  # the site's own, which no retry would mend
                final = error
                break
            finally:
                lost_at = time.monotonic()
                if lost_at - connected_at > delay:  # otherwise something cuts us off at once
                    delay = FIRST_RETRY_SECONDS
        except OSError as error:
            problem = f"Site {route.site} cannot reach {route.address}: {describe(error)}."
        except TurnedAway as refusal:
            if not (
                refusal.revoked and credentials and route.credentials().certificate != credentials.certificate
            ):
                raise
            continue
        except (Distrust, Refused) as error:
            if not admitted_before:
                raise
            problem = str(error)  # in mid-run, somebody may yet renew the certificate
        now = time.monotonic()
        if give_up is not None and now - lost_at >= give_up:
            raise FedcoreError(f"{problem} Gave up after {give_up:g} s.")
        if problem != said or now - said_at > REPEAT_NOTICE_SECONDS:
            logger.warning("%s Trying again until it works.", problem)
            said, said_at = problem, now
        await asyncio.sleep(delay * random.uniform(0.5, 1))  # so that sites do not all return together
        delay = min(2 * delay, LONGEST_RETRY_SECONDS)

    raise final
