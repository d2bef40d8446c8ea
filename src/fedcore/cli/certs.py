import shlex
from datetime import UTC, datetime
from pathlib import Path

import click

from fedcore.cli.options import PATH, certs_option, program
from fedcore.cli.wording import table
from fedcore.errors import Refused
from fedcore.identity import authority
from fedcore.identity.certificates import hosts_of
from fedcore.identity.credentials import AUTHORITY, server_credentials
from fedcore.identity.inventory import inventory
from fedcore.identity.names import site_id
from fedcore.identity.register import Register
from fedcore.text import plural

SOON_DAYS = 30

days_option = click.option(
    "--days",
    type=click.FloatRange(0, authority.AUTHORITY_DAYS, min_open=True),
    default=authority.DAYS,
    show_default=True,
    help="How long the certificate is valid.",
)


@click.group()
def certs() -> None:
    """Make, list and revoke identities. A running server follows these changes within a second."""


@certs.command()
@click.option(
    "--host", "hosts", multiple=True, help="A name or address by which sites reach the server. Repeatable."
)
@click.option(
    "--port", type=click.IntRange(1, 65535), help="The port to write in sites' files.  [default: 8443]"
)
@days_option
@certs_option
def init(hosts: tuple[str, ...], port: int | None, days: float, certs: Path) -> None:
    """Create the authority and the server's certificate.

    Run it again to renew the server's certificate or add names. The authority is never replaced.
    """
    existed = (certs / AUTHORITY).exists()
    authority.init(certs, hosts, port, days)
    server = server_credentials(certs)
    click.echo(f"{'Kept' if existed else 'Created'} the authority in {certs}. Keep its ca.key secret.")
    click.echo(f"{server.path} is for {', '.join(hosts_of(server.certificate))}.")
    click.echo(f"Next, for each site: {program()} certs issue --id NAME{_certs_flag(certs)}")


@certs.command()
@click.option("--id", "sites", required=True, multiple=True, help="The site's number or name. Repeatable.")
@days_option
@certs_option
def issue(sites: tuple[str, ...], days: float, certs: Path) -> None:
    """Write the one file that a site needs to join. Run it again to renew."""
    paths = authority.issue(certs, [site_id(site) for site in sites], days)
    server = "" if Register.read(certs).server else " --server HOST:PORT"
    for path in paths:
        click.echo(f"Wrote {path}. It holds the site's private key, so send it securely. At the site:")
        click.echo(f"  {program()} join --certs {shlex.quote(path.name)}{server}")


@certs.command()
@click.option("--id", "site", required=True, help="This site's number or name.")
@certs_option
def request(site: str, certs: Path) -> None:
    """At a site: make a key that stays here, and a request for the operator to sign."""
    path = authority.request(certs, site_id(site))
    click.echo(f"Wrote {path}, which is not secret. Send it to the server's operator, who runs:")
    click.echo(f"  {program()} certs sign {shlex.quote(path.name)}")
    click.echo(f"Put the answer, {path.stem}.crt, in {certs}.")


@certs.command()
@click.argument("request_file", metavar="REQUEST.csr", type=PATH)
@click.option("--id", "site", help="The site that the request must be for.  [default: as in the file's name]")
@days_option
@certs_option
def sign(request_file: Path, site: str | None, days: float, certs: Path) -> None:
    """Answer a site's request with a certificate."""
    name, path = authority.sign(certs, request_file, None if site is None else site_id(site), days)
    click.echo(f"Wrote {path} for site {name}. It is not secret. The site puts it beside its key, and runs:")
    click.echo(f"  {program()} join --id {shlex.quote(name)}")


@certs.command()
@click.option("--id", "site", required=True, help="The site to shut out.")
@click.option("--keep", type=PATH, metavar="FILE", help="One certificate of the site's that stays valid.")
@certs_option
def revoke(site: str, keep: Path | None, certs: Path) -> None:
    """Revoke a site's certificates. One issued afterwards lets it back in."""
    name = site_id(site)
    authority.revoke(certs, name, keep)
    click.echo(f"Revoked every certificate of site {name}{f' but {keep}' if keep else ''}.")


@certs.command("list")
@certs_option
def list_(certs: Path) -> None:
    """Show every certificate, and when it expires."""
    rows = [["who", "expires", "status"]]
    for who, expires, revoked in inventory(certs):
        days = (expires - datetime.now(UTC)).days if expires else 0
        status = "expired" if days < 0 else f"valid, {plural(days, 'day')} left"
        status += "; renew it soon" if 0 <= days < SOON_DAYS else ""
        rows.append([who, f"{expires:%Y-%m-%d}" if expires else "", "revoked" if revoked else status])
    if len(rows) == 1:
        raise Refused(f"There are no certificates in {certs}. `{program()} certs init` makes the first.")
    click.echo(table(rows, left=3))


def _certs_flag(certs: Path) -> str:
    return "" if certs == Path("certs") else f" --certs {shlex.quote(str(certs))}"
