"""Which certificates the server accepts right now. It follows the folder, so changes need no restart."""

import logging
from collections.abc import Collection
from pathlib import Path

from cryptography import x509

from fedcore.errors import Refused
from fedcore.identity.certificates import has_expired
from fedcore.identity.credentials import AUTHORITY, SERVER, server_credentials
from fedcore.identity.register import REGISTER, Register

logger = logging.getLogger(__name__)


class Gate:
    def __init__(self, folder: Path, allowed: Collection[str] = ()) -> None:
        self._folder = folder
        self._allowed = set(allowed)
        self._seen = self._stamps()
        self._register = Register.read(folder)
        self.credentials = server_credentials(folder)

    def refresh(self) -> None:
        if (stamps := self._stamps()) == self._seen:
            return
        self._seen = stamps
        try:
            if (self._folder / REGISTER).exists():  # losing the file must not lift a revocation
                self._register = Register.read(self._folder)
            self.credentials = server_credentials(self._folder)
        except Refused as error:
            logger.warning("%s The server keeps what it had loaded.", error)

    def is_revoked(self, site: str, certificate: x509.Certificate) -> bool:
        return self._register.is_revoked(site, certificate)

    def objection(self, site: str, certificate: x509.Certificate) -> str | None:
        if self.is_revoked(site, certificate):
            return "its certificate was revoked"
        if has_expired(certificate):
            return f"its certificate expired on {certificate.not_valid_after_utc:%Y-%m-%d}"
        if self._allowed and site not in self._allowed:
            return "it is not among the sites that the server was told to --allow"
        return None

    def _stamps(self) -> list[tuple[int, int] | None]:
        names = [REGISTER, AUTHORITY, *(f"{SERVER}.{suffix}" for suffix in ("pem", "crt", "key"))]
        return [_stamp(self._folder / name) for name in names]


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_ino
