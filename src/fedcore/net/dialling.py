"""A site's way in: from its files and an address to an admitted connection."""

import asyncio
import socket
import ssl
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from fedcore.errors import FedcoreError, ProtocolError
from fedcore.identity.authority import provide_local
from fedcore.identity.certificates import hosts_of, site_of
from fedcore.identity.credentials import Credentials, site_credentials
from fedcore.identity.names import Address, site_id
from fedcore.messages import Admitted, Hello, Refusal
from fedcore.net.connection import Connection
from fedcore.net.stream import Stream
from fedcore.net.tls_errors import HOST_MISMATCH, explain_to_site
from fedcore.text import printable

CONNECT_SECONDS = 10
ADMISSION_SECONDS = 30


class Distrust(FedcoreError):
    """One side's certificate, or the address, is wrong. Only a person can mend that."""


class TurnedAway(FedcoreError):
    def __init__(self, site: str, refusal: Refusal) -> None:
        super().__init__(f"The server refused site {site}: {printable(refusal.reason).rstrip('.')}.")
        self.revoked = refusal.revoked


@dataclass(frozen=True)
class Route:
    site: str
    certs: Path
    address: Address
    server_name: str  # the name that the server's certificate must bear

    @classmethod
    def find(
        cls, site: str | int | None, certs: Path, server: str | None, server_name: str | None
    ) -> "Route":
        """Fill in what the site's file knows. For a server on this machine, make the file if need be."""
        name = None if site is None else site_id(site)
        address = Address.parse(server) if server else None
        if name and (address is None or address.is_loopback) and certs.suffix not in (".pem", ".crt"):
            provide_local(certs, [name])
        credentials = site_credentials(certs, name)
        address = address or credentials.server or Address()
        return cls(site_of(credentials.certificate), certs, address, server_name or address.host)

    def credentials(self) -> Credentials:
        """Read afresh for each connection, so that a renewal needs no restart."""
        return site_credentials(self.certs, self.site)


async def dial(route: Route, credentials: Credentials, *, check_only: bool = False) -> Connection:
    """Raises OSError if trying again may help, and FedcoreError if not."""
    try:
        connection = Connection(await _open(route, credentials.context))
        try:
            connection.send(Hello(site=route.site, check_only=check_only))
            async with asyncio.timeout(ADMISSION_SECONDS):
                answer, specs = await connection.receive()
            if isinstance(answer, Refusal):
                raise TurnedAway(route.site, answer)
            if not isinstance(answer, Admitted) or specs:
                raise ProtocolError("it did not answer the hello")
        except BaseException:
            await connection.close(gently=False)
            raise
    except ssl.SSLError as error:
        if getattr(error, "verify_code", None) in HOST_MISMATCH:
            raise Distrust(await _explain_names(route)) from None
        if reason := explain_to_site(error):
            raise Distrust(f"Cannot join {route.address} with {credentials.path}: {reason}.") from None
        raise
    connection.keep_alive(answer.idle_seconds, peer_always_reads=False)  # it may hold an upload back
    return connection


async def _open(route: Route, context: ssl.SSLContext) -> Stream:
    stream = Stream(await _connect(route.address), context, route.server_name)
    try:
        async with asyncio.timeout(ADMISSION_SECONDS):
            await stream.handshake()
    except BaseException:
        await stream.close()
        raise
    return stream


async def _connect(address: Address) -> socket.socket:
    """Try each address that the name has."""
    loop, failure = asyncio.get_running_loop(), OSError("the name has no address")
    for family, kind, protocol, _, where in await loop.getaddrinfo(*address, type=socket.SOCK_STREAM):
        try:
            with ExitStack() as unless_connected:
                raw = unless_connected.enter_context(socket.socket(family, kind, protocol))
                raw.setblocking(False)
                async with asyncio.timeout(CONNECT_SECONDS):
                    await loop.sock_connect(raw, where)
                unless_connected.pop_all()
                return raw
        except OSError as error:
            failure = error
    raise failure


async def _explain_names(route: Route) -> str:
    """Shake hands once more, checking only the authority, to read the names. Nothing else is sent."""
    context = route.credentials().context
    context.check_hostname = False
    stream = await _open(route, context)
    names = printable(", ".join(hosts_of(stream.peer_certificate()))) or "no host at all"
    await stream.close()
    return (
        f"The server at {route.address} has a certificate for {names}, not for {route.server_name}. "
        "Use one of those names in --server or --server-name, or have its operator run "
        f"`fedcore certs init --host {route.server_name}`."
    )
