"""Every certificate that a folder knows of."""

from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from fedcore.identity.certificates import hosts_of, read_certificates, site_of
from fedcore.identity.credentials import AUTHORITY, SERVER, credential_files, site_stem
from fedcore.identity.register import Register, serial_of
from fedcore.text import natural_order


class Listed(NamedTuple):
    who: str
    expires: datetime | None
    revoked: bool = False


def inventory(certs: Path) -> list[Listed]:
    """`certs` is a folder, or one site's file."""
    listed = []
    if (certs / AUTHORITY).exists():
        listed += [Listed("authority", c.not_valid_after_utc) for c in read_certificates(certs / AUTHORITY)]
    for path in credential_files(certs, SERVER):
        server = read_certificates(path)[0]
        listed.append(Listed(f"server ({', '.join(hosts_of(server))})", server.not_valid_after_utc))

    register = Register.read(certs)
    sites = {issued.serial: Listed(issued.site, issued.expires, issued.revoked) for issued in register.issued}
    files = [certs] if certs.is_file() else [f for s in ("*.pem", "*.crt") for f in certs.glob(site_stem(s))]
    for certificate in (read_certificates(path)[0] for path in files):
        site = site_of(certificate)
        revoked = register.is_revoked(site, certificate)
        sites[serial_of(certificate)] = Listed(site, certificate.not_valid_after_utc, revoked)
    unseen = [Listed(site, None, True) for site in register.barred - {item.who for item in sites.values()}]
    ordered = sorted([*sites.values(), *unseen], key=lambda item: natural_order(item.who))
    return listed + [item._replace(who=f"site {item.who}") for item in ordered]
