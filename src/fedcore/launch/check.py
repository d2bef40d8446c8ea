"""`join --check`: can this site get in? It takes no place in the run."""

import asyncio
import time

from fedcore.errors import FedcoreError
from fedcore.identity.certificates import hosts_of
from fedcore.messages import PROTOCOL
from fedcore.net.dialling import Route, dial
from fedcore.net.loops import new_loop
from fedcore.net.tls_errors import describe


def check(route: Route) -> list[str]:
    """Lines that describe the connection. Raises FedcoreError with the cause if there is none."""
    with asyncio.Runner(loop_factory=new_loop) as runner:
        try:
            return runner.run(_check(route))
        except OSError as error:
            raise FedcoreError(
                f"Cannot reach {route.address}: {describe(error)}. Check the address, that the server runs "
                "(with --host 0.0.0.0 if it is on another machine), and that no firewall is between."
            ) from None


async def _check(route: Route) -> list[str]:
    credentials, began = route.credentials(), time.monotonic()
    connection = await dial(route, credentials, check_only=True)
    milliseconds, server = (time.monotonic() - began) * 1000, connection.stream.peer_certificate()
    lines = [
        f"Connected to {route.address} in {milliseconds:.0f} ms "
        f"({connection.stream.describe()}, protocol {PROTOCOL}).",
        f"The server's certificate is for {', '.join(hosts_of(server))}, "
        f"until {server.not_valid_after_utc:%Y-%m-%d}.",
        f"The server accepts {credentials.path} as site {route.site}, "
        f"until {credentials.certificate.not_valid_after_utc:%Y-%m-%d}.",
        "OK: this site can join.",
    ]
    await connection.close(gently=False)
    return lines
