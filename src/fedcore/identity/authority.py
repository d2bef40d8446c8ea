"""The federation's own certificate authority, which lives in a folder."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from cryptography import x509
from filelock import FileLock

from fedcore.errors import Refused
from fedcore.files import write_atomically
from fedcore.identity import certificates
from fedcore.identity.certificates import PublicKey, key_pem, new_key, pem, read_certificates, read_key
from fedcore.identity.credentials import AUTHORITY, SERVER, awaits_signing, credential_files, site_stem
from fedcore.identity.names import LOOPBACK_NAMES, Address
from fedcore.identity.register import Register
from fedcore.text import suggest

AUTHORITY_KEY = "ca.key"
AUTHORITY_DAYS = 3650
DAYS = 365
PRIVATE = 0o600
SUFFIXES = (".pem", ".crt", ".csr", ".key")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """`serve` and several `join` may all make their first certificates at the same moment."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            if not (folder / ".gitignore").exists():
                (folder / ".gitignore").write_text(
                    "*.key\n*.pem\n*.crt\n*.csr\nregister.json\n.lock\n.gitignore\n"
                )
            yield
    except OSError as error:
        raise Refused(
            f"Cannot write certificates in {folder}: {error.strerror}. Choose another --certs."
        ) from None


def init(folder: Path, hosts: Sequence[str] = (), port: int | None = None, days: float = DAYS) -> None:
    """Create the authority unless it exists, and give the server a fresh certificate.

    The server keeps the names that it had, since sites may be using them.
    """
    with _locked(folder):
        _create_authority(folder)
        _issue_server(folder, hosts, days)
        register = Register.read(folder)
        if hosts or port:
            known = Address.parse(register.server) if register.server else Address()
            register.server = str(Address(hosts[0] if hosts else known.host, port or known.port))
            register.write(folder)


def issue(folder: Path, sites: Iterable[str], days: float = DAYS) -> list[Path]:
    """Write for each site one file with its key, its certificate, the authority and the server's address."""
    with _locked(folder):
        return _issue_sites(folder, sites, days)


def request(folder: Path, site: str) -> Path:
    """At a site: make a key that never leaves, and a request to send. A renewal keeps the key."""
    with _locked(folder):
        key_file, request_file = (folder / f"{site_stem(site)}.{suffix}" for suffix in ("key", "csr"))
        if not key_file.exists():
            write_atomically(key_file, key_pem(new_key()), mode=PRIVATE)
        key = read_key(key_file)
        builder = x509.CertificateSigningRequestBuilder().subject_name(certificates.name_of(site))
        write_atomically(request_file, pem(builder.sign(key, certificates.hash_for(key))))
    return request_file


def sign(folder: Path, request_file: Path, expected: str | None, days: float = DAYS) -> tuple[str, Path]:
    """Answer a request. Only its name and key are taken, whatever else it asks for."""
    try:
        asked = x509.load_pem_x509_csr(certificates.read_file(request_file))
    except ValueError:
        raise Refused(
            f"{request_file} is not a certificate request. `fedcore certs request` makes one."
        ) from None
    site, public = certificates.site_of(asked), asked.public_key()
    if not asked.is_signature_valid:
        raise Refused(f"{request_file} was changed after it was made. Ask the site for a new one.")
    if not isinstance(public, PublicKey):
        raise Refused(f"{request_file} has a key that TLS 1.3 cannot use. Ask for RSA, ECDSA or Ed25519.")
    # The operator sees the file's name, not what is in it, so the two must agree.
    if site != expected if expected else request_file.stem not in (site, site_stem(site)):
        raise Refused(
            f"{request_file} asks to be site {site}. If that is right, confirm it with --id '{site}'."
        )
    with _locked(folder):
        register = Register.read(folder)
        content = _certify(folder, register, site, public, days)
        register.write(folder)
        write_atomically(path := folder / f"{site_stem(site)}.crt", content)
    return site, path


def revoke(folder: Path, site: str, keep: Path | None = None) -> None:
    """Bar every certificate of a site, except `keep`."""
    if not (folder / AUTHORITY).exists():
        raise Refused(f"{folder} has no {AUTHORITY}. Pass the folder that the server uses, with --certs.")
    with _locked(folder):
        register = Register.read(folder)
        known = {issued.site for issued in register.issued}
        if site not in known and known and (folder / AUTHORITY_KEY).exists() and not keep:
            # A slip of the finger must not look like a revocation.
            raise Refused(
                f"No certificate was issued to site {site}, so nothing was revoked. {suggest(site, known)}"
            )
        register.revoke(site)
        if keep:
            kept = read_certificates(keep)[0]
            if certificates.site_of(kept) != site:
                raise Refused(
                    f"{keep} is site {certificates.site_of(kept)}'s certificate, not site {site}'s."
                )
            register.issued = [
                issued for issued in register.issued if int(issued.serial, 16) != kept.serial_number
            ]
            register.record(site, kept)
        register.write(folder)


def provide_local(folder: Path, sites: Iterable[str] = (), hosts: Sequence[str] | None = None) -> None:
    """First use: make what is missing for these sites, and with `hosts` for the server. Replaces nothing."""

    def lacking() -> tuple[list[str], bool]:
        absent = [site for site in sites if not credential_files(folder, site_stem(site))]
        return absent, hosts is not None and not credential_files(folder, SERVER)

    if folder.is_file() or not any(lacking()):
        return
    with _locked(folder):
        # Files from another authority must not be mixed with those of a new one.
        if not (folder / AUTHORITY_KEY).exists() and any(
            path.suffix in SUFFIXES for path in folder.iterdir()
        ):
            return
        _create_authority(folder)
        absent, no_server = lacking()
        if no_server:
            _issue_server(folder, hosts or (), DAYS)
        register = Register.read(folder)
        _issue_sites(
            folder,
            [site for site in absent if site not in register.barred and not awaits_signing(folder, site)],
            DAYS,
        )


def _create_authority(folder: Path) -> None:
    if not (folder / AUTHORITY).exists():
        if not (folder / AUTHORITY_KEY).exists():
            write_atomically(folder / AUTHORITY_KEY, key_pem(new_key()), mode=PRIVATE)
        name = f"fedcore authority {secrets.token_hex(4)}"
        authority = certificates.make_authority(read_key(folder / AUTHORITY_KEY), name, AUTHORITY_DAYS)
        write_atomically(folder / AUTHORITY, pem(authority))


def _signed(
    folder: Path, name: str, public: PublicKey, days: float, hosts: Sequence[str] = ()
) -> list[x509.Certificate]:
    """A new certificate, followed by the authority's."""
    if not (folder / AUTHORITY_KEY).exists() or not (folder / AUTHORITY).exists():
        raise Refused(
            f"{folder} cannot sign: it lacks {AUTHORITY} or {AUTHORITY_KEY}. Pass the authority's folder "
            "with --certs, or start a new federation with `fedcore certs init` in an empty one."
        )
    chain, key = read_certificates(folder / AUTHORITY), read_key(folder / AUTHORITY_KEY)
    if chain[0].public_key() != key.public_key():
        raise Refused(f"{folder / AUTHORITY_KEY} is not the key of {folder / AUTHORITY}. Restore the pair.")
    return [certificates.make_leaf(chain[0], key, name, public, days, hosts), *chain]


def _issue_server(folder: Path, hosts: Sequence[str], days: float) -> None:
    path, key = folder / f"{SERVER}.pem", new_key()
    old = certificates.hosts_of(read_certificates(path)[0]) if path.exists() else []
    names = list(dict.fromkeys([*hosts, *old, *LOOPBACK_NAMES]))
    chain = _signed(folder, "fedcore server", key.public_key(), days, names)
    write_atomically(path, key_pem(key) + pem(*chain), mode=PRIVATE)


def _issue_sites(folder: Path, sites: Iterable[str], days: float) -> list[Path]:
    register, paths = Register.read(folder), []
    for site in sites:
        key = new_key()
        paths.append(folder / f"{site_stem(site)}.pem")
        content = _certify(folder, register, site, key.public_key(), days) + key_pem(key)
        write_atomically(paths[-1], content, mode=PRIVATE)
    register.write(folder)
    return paths


def _certify(folder: Path, register: Register, site: str, public: PublicKey, days: float) -> str:
    chain = _signed(folder, site, public, days)
    register.record(site, chain[0])
    address = f"server: {register.server}\n" if register.server else ""
    return f"fedcore site file, format 1\n{address}{pem(*chain)}"
