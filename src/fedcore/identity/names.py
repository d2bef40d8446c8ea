"""Site ids and server addresses."""

import ipaddress
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from fedcore.errors import Refused

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8443
LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


def site_id(name: str | int) -> str:
    """The one spelling of an id: `01` is `1`. It is safe in a file name and in a terminal."""
    text = str(name).strip()
    if not re.fullmatch(r"\w([\w .'-]*\w)?", text) or len(text.encode()) > 64:
        raise Refused(
            f"{text[:80]!r} cannot be a site's id. Use a number, or a name of up to 64 letters, digits, "
            "spaces, dots and hyphens that starts and ends with a letter or digit."
        )
    return str(int(text)) if text.isdecimal() else text


def site_ids(names: Sequence[str]) -> list[str]:
    """The names, if they can all be ids, each different in more than letter case. Otherwise numbers."""
    with suppress(Refused):
        ids = list(map(site_id, names))
        if len({name.casefold() for name in ids}) == len(ids):
            return ids
    return [str(number) for number in range(1, len(names) + 1)]


class Address(NamedTuple):
    host: str = DEFAULT_HOST
    port: int = DEFAULT_PORT

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = re.fullmatch(
            r"(?:\[([0-9a-fA-F:.]+)\]|([\w-]{1,63}(?:\.[\w-]{1,63})*))(?::(\d{1,5}))?", text.strip()
        )
        if not match or not 0 < int(match[3] or DEFAULT_PORT) < 65536:
            raise Refused(f"{text!r} is not a server address. Write HOST:PORT, such as fl.example.org:8443.")
        return cls(match[1] or match[2], int(match[3] or DEFAULT_PORT))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        address = ip_address(self.host)
        return address.is_loopback if address else self.host == "localhost"


def ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
