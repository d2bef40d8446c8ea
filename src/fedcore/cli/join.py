import os
from functools import partial
from pathlib import Path

import click

from fedcore.cli.display import PlainDisplay
from fedcore.cli.options import PATH, reading_options, secret_option
from fedcore.cli.wording import describe_preparation
from fedcore.defaults import FEWEST_IN_A_SUM
from fedcore.errors import FedcoreError, Refused
from fedcore.text import printable


@click.command()
@click.option("--id", "site", help="This site's number or name. Not needed if --certs is the site's file.")
@click.option("--data", metavar="PATH", help="This site's table, or its data in the job's format.")
@reading_options
@click.option("--key", metavar="COLUMN", help="In vertical learning: the column by which rows are matched.")
@click.option(
    "--target", metavar="COLUMN", help="In vertical learning: this party's labels, if not the job's."
)
@secret_option
@click.option("--server", metavar="HOST:PORT", help="[default: as in the site's file, or 127.0.0.1:8443]")
@click.option("--server-name", help="The name on the server's certificate, if not the host in --server.")
@click.option(
    "--certs", type=PATH, default=Path("certs"), show_default=True, help="The site's file, or its folder."
)
@click.option("--check", is_flag=True, help="Test the connection and the certificates, without training.")
@click.option(
    "--model", help="This site's copy of the job's model file; or its own choice, where sites may differ."
)
@click.option("--local", metavar="FILE.py:name", help="This site's copy of the job's local rule.")
@click.option("--partition", metavar="FILE.py:name", help="This site's copy of the job's partition.")
@click.option("--codec", metavar="FILE.py:name", help="This site's copy of the job's codec.")
@click.option("--split", metavar="FILE.py:name", help="This site's copy of the job's split.")
@click.option("--device", help="auto, cpu, cuda or cuda:N.  [default: as in the job]")
@click.option(
    "--resources", metavar="KEY=X,...", help="For selectors: speed, bandwidth, memory, battery, cost."
)
@click.option(
    "--share-rows", is_flag=True, help="Let the server have raw training rows, for --selector hybrid."
)
@click.option(
    "--require-secure-aggregation",
    "secure",
    type=int,
    is_flag=False,
    flag_value=FEWEST_IN_A_SUM,
    default=0,
    metavar="[N]",
    help=f"Refuse a job without it, or with sums of fewer than N sites.  [N: {FEWEST_IN_A_SUM}]",
)
@click.option(
    "--max-epsilon", type=float, metavar="X", help="Refuse a job that would spend more, with earlier runs."
)
@click.option("--max-delta", type=float, metavar="X", help="With --max-epsilon.  [default: 1e-05]")
@click.option("--out", type=PATH, help="Where this site's folder for the run goes.  [default: runs]")
@click.option(
    "--give-up", type=click.FloatRange(0), metavar="SECONDS", help="Stop after this long without a server."
)
def join(
    site: str | None,
    data: str | None,
    encoding: str | None,
    sheet: str | None,
    key: str | None,
    target: str | None,
    secret: Path | None,
    server: str | None,
    server_name: str | None,
    certs: Path,
    check: bool,
    resources: str | None,
    share_rows: bool,
    secure: int,
    max_epsilon: float | None,
    max_delta: float | None,
    out: Path | None,
    give_up: float | None,
    **own: str | None,
) -> None:
    """Take part as one site.

    It waits for the server, reconnects by itself, and ends with a copy of the final model.
    """
    from fedcore.client.choices import Offer, SiteChoices, declared, pick_device
    from fedcore.client.floor import Floor
    from fedcore.client.own_data import own_holding
    from fedcore.data.loading import path_in
    from fedcore.launch.check import check as check_route
    from fedcore.launch.cores import share_cores
    from fedcore.launch.site import BuiltInSite
    from fedcore.messages import Welcome
    from fedcore.net.dialling import Route
    from fedcore.net.link import Link
    from fedcore.tables import Reading

    offer = Offer(resources=declared(resources), shares_rows=share_rows)
    floor = Floor.of(secure, max_epsilon, max_delta)
    if data:
        path_in(data)
    route = Route.find(site, certs, server, server_name)
    if check:
        click.echo("\n".join(map(printable, check_route(route))))
        return
    pick_device(own["device"] or "cpu")

    reading = Reading(encoding=encoding, sheet=sheet)
    if key:
        from fedcore.launch import party

        if not data or floor != Floor():
            raise Refused("--key is for vertical learning, which needs --data FILE and has no privacy floor.")
        share_cores(os.cpu_count() or 1)  # its steps are too small for more threads
        with PlainDisplay():
            table = party.read_own_table(data, reading, key)
            brought = party.belongings(route, table, key, target, party.read_secret(secret))
            enter = partial(party.training_party, route, SiteChoices(**own), out, brought)
            folder = party.PartyLine(route, enter).take_part(give_up).folder
        return click.echo(f"The run has finished. This party's part of the model is in {folder}", err=True)
    if target or secret:
        raise Refused("--target and --secret are for vertical learning here. Add --key, or leave them out.")

    def on_ready(welcome: Welcome) -> None:
        for line in (
            describe_preparation(welcome.preparation.digest()) if welcome.preparation and data else ()
        ):
            display.say(line)
        if route.address.is_loopback:  # then the other sites are on this machine too
            share_cores(welcome.job.clients)

    hold = partial(own_holding, route.site, data, reading)
    with PlainDisplay() as display:
        member = BuiltInSite(
            Link(route, give_up), SiteChoices(**own), hold, out, on_ready=on_ready, offer=offer, floor=floor
        )
        try:
            member.take_part()
        except KeyboardInterrupt:
            raise FedcoreError(
                f"Site {route.site} has left the run. The same command joins it again."
            ) from None
    click.echo(f"The run has finished. The final model is in {member.save_model()}", err=True)
