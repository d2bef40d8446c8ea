"""Finding the files that prove an identity, and turning them into a TLS context."""

import re
import ssl
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509

from fedcore.errors import Refused
from fedcore.identity.certificates import has_expired, pem, read_certificates, read_file, read_key, site_of
from fedcore.identity.names import Address, site_id
from fedcore.identity.signing import Authority, Identity, is_issued

AUTHORITY = "ca.crt"
SERVER = "server"


def site_stem(site: str) -> str:
    return f"site-{site}"


@dataclass(frozen=True)
class Credentials:
    path: Path
    key_file: Path
    certificate: x509.Certificate
    context: ssl.SSLContext
    server: Address | None  # from a line in a site's file


def credential_files(folder: Path, stem: str) -> list[Path]:
    """STEM.pem holds a key and its certificate. STEM.crt has its key beside it, in STEM.key."""
    found = [folder / f"{stem}.pem"] if (folder / f"{stem}.pem").exists() else []
    if (folder / f"{stem}.crt").exists() and (folder / f"{stem}.key").exists():
        found.append(folder / f"{stem}.crt")
    return found


def awaits_signing(folder: Path, site: str) -> bool:
    return (folder / f"{site_stem(site)}.key").exists() and not (folder / f"{site_stem(site)}.crt").exists()


def server_credentials(folder: Path) -> Credentials:
    if not (files := credential_files(folder, SERVER)):
        raise Refused(
            f"{folder} has no certificate for the server. Put server.crt, server.key and {AUTHORITY} there, "
            "or run `fedcore certs init` where the authority's key is."
        )
    return _load(_newest(files), ssl.PROTOCOL_TLS_SERVER, "Renew it with `fedcore certs init`.")


def site_credentials(certs: Path, site: str | None) -> Credentials:
    """`certs` is a site's file, or a folder. Without `site`, the folder must hold only one site's files."""
    path = certs if certs.is_file() else _find_site_file(certs, site)
    credentials = _load(path, ssl.PROTOCOL_TLS_CLIENT, "Ask the server's operator for a new one.")
    if site and (owner := site_of(credentials.certificate)) != site:
        raise Refused(
            f"{path} is the certificate of site {owner}, not of site {site}. Use its own id or file."
        )
    return credentials


def _find_site_file(folder: Path, site: str | None) -> Path:
    if site is None:
        stems = {path.stem for path in folder.glob(site_stem("*")) if credential_files(folder, path.stem)}
        if len(stems) != 1:
            raise Refused("Say which site this is, with --id, or pass the site's file with --certs.")
        site = site_id(stems.pop().removeprefix(site_stem("")))
    if files := credential_files(folder, site_stem(site)):
        return _newest(files)
    if awaits_signing(folder, site):
        raise Refused(
            f"{folder} has site {site}'s key, but not yet the signed {site_stem(site)}.crt. Put it there."
        )
    raise Refused(
        f"There is no certificate for site {site} in {folder}. Ask the server's operator to run "
        f"`fedcore certs issue --id '{site}'` and send you {site_stem(site)}.pem, then pass it with --certs."
    )


def _newest(files: list[Path]) -> Path:
    return max(files, key=lambda path: read_certificates(path)[0].not_valid_before_utc)


def _load(path: Path, side: ssl._SSLMethod, renewal: str) -> Credentials:
    content = read_file(path)
    certificate, *chain = read_certificates(path)
    if has_expired(certificate):
        raise Refused(
            f"The certificate in {path} expired on {certificate.not_valid_after_utc:%Y-%m-%d}. {renewal}"
        )
    key_file = path if b"PRIVATE KEY-----" in content else path.with_suffix(".key")
    if read_key(key_file).public_key() != certificate.public_key():
        raise Refused(f"The key in {key_file} does not belong to the certificate in {path}. {renewal}")
    with suppress(OSError):  # a file that came by mail or on a stick is readable by everyone
        if key_file.stat().st_mode & 0o007:
            key_file.chmod(0o600)

    context = ssl.SSLContext(side)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    context.hostname_checks_common_name = False  # or a site could be named after the server's host
    if side == ssl.PROTOCOL_TLS_SERVER:
        context.num_tickets = 0  # every connection shows its certificate afresh
    context.load_verify_locations(cadata=pem(*_trusted(path, chain, side)))
    try:
        context.load_cert_chain(path, key_file)
    except ssl.SSLError as error:
        raise Refused(
            f"TLS cannot use {path} ({error.reason or 'it is not plain PEM text'}). Copy the file again "
            "unchanged. Keys must be RSA of 2048 bits or more, ECDSA or Ed25519."
        ) from None
    line = re.search(rb"^server: *(\S+)", content, re.MULTILINE)
    server = line and Address.parse(line[1].decode(errors="replace"))
    return Credentials(path, key_file, certificate, context, server)


def _trusted(path: Path, chain: list[x509.Certificate], side: ssl._SSLMethod) -> list[x509.Certificate]:
    """A site trusts the authority in its own file. The server trusts ca.crt alone: the issuer of its own
    certificate may be a public one, which would vouch for strangers."""
    beside = path.with_name(AUTHORITY)
    if side == ssl.PROTOCOL_TLS_CLIENT and chain:
        from_fedcore = read_file(path).startswith(b"fedcore site file")
        if from_fedcore or not beside.exists():
            return chain
    if not beside.exists():
        raise Refused(f"{beside} is missing. It is the certificate of the authority to trust.")
    return read_certificates(beside)


def server_identity(credentials: Credentials) -> Identity:
    authority = Authority(read_certificates(credentials.path.with_name(AUTHORITY)))
    return Identity("", read_key(credentials.key_file), credentials.certificate, authority)


def site_identity(credentials: Credentials) -> Identity:
    """It knows the others by its own issuer. The server's may be a public one, which vouches for anyone."""
    own, beside = credentials.certificate, credentials.path.with_name(AUTHORITY)
    known = [
        *read_certificates(credentials.path)[1:],
        *(read_certificates(beside) if beside.exists() else ()),
    ]
    if not (issuers := [issuer for issuer in known if is_issued(own, issuer)]):
        raise Refused(f"This job needs the certificate of this site's issuer. Put it in {beside}.")
    return Identity(site_of(own), read_key(credentials.key_file), own, Authority(issuers))
