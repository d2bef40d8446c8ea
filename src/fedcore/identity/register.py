"""register.json: what the authority has issued, and which sites are revoked."""

from datetime import datetime
from pathlib import Path
from typing import Literal

from cryptography import x509
from pydantic import BaseModel, ValidationError

from fedcore.errors import Refused
from fedcore.files import write_atomically
from fedcore.identity.certificates import read_file

REGISTER = "register.json"


class Issued(BaseModel):
    site: str
    serial: str
    expires: datetime
    revoked: bool = False


class Register(BaseModel):
    """Revoking bars an id, so it also covers certificates from another authority that we never saw.

    A barred id gets in only with a certificate recorded here afterwards.
    """

    format: Literal[1] = 1
    server: str | None = None  # the address to put in sites' files
    issued: list[Issued] = []
    barred: set[str] = set()

    @classmethod
    def read(cls, folder: Path) -> "Register":
        path = folder / REGISTER
        try:
            return cls.model_validate_json(read_file(path, most=-1)) if path.exists() else cls()
        except ValidationError:
            raise Refused(
                f"{path} is damaged, or from a newer fedcore. It says who is revoked: restore a backup."
            ) from None

    def write(self, folder: Path) -> None:
        write_atomically(folder / REGISTER, self.model_dump_json(indent=1) + "\n")

    def record(self, site: str, certificate: x509.Certificate) -> None:
        self.issued.append(
            Issued(site=site, serial=serial_of(certificate), expires=certificate.not_valid_after_utc)
        )

    def revoke(self, site: str) -> None:
        self.barred.add(site)
        for issued in self.issued:
            issued.revoked |= issued.site == site

    def is_revoked(self, site: str, certificate: x509.Certificate) -> bool:
        if site not in self.barred:
            return False
        serial = serial_of(certificate)
        return not any(i.site == site and i.serial == serial and not i.revoked for i in self.issued)


def serial_of(certificate: x509.Certificate) -> str:
    return f"{certificate.serial_number:x}"
