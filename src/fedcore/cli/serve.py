import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fedcore.cli.display import PlainDisplay, display_for
from fedcore.cli.options import (
    PATH,
    certs_option,
    job_options,
    json_option,
    offering_fix,
    one_job,
    out_option,
    program,
    reading_options,
)
from fedcore.cli.wording import describe_result, describe_trouble
from fedcore.completion import make_job
from fedcore.defaults import GENERATED, sites_bring_their_own, split_data
from fedcore.errors import Refused
from fedcore.identity.names import DEFAULT_HOST, DEFAULT_PORT, Address, site_id
from fedcore.job import EXPERIMENT_ONLY, EXTERNAL, Job
from fedcore.presets import POOLED
from fedcore.text import flag, listing, plural

if TYPE_CHECKING:
    from fedcore.launch.server import Venue

EXAMPLES_SHOWN = 4


@click.command()
@job_options(without=EXPERIMENT_ONLY)
@click.option("--host", default=DEFAULT_HOST, show_default=True, help="The address to bind; 0.0.0.0 for all.")
@click.option(
    "--port", type=click.IntRange(0, 65535), help=f"[default: as in the sites' files, or {DEFAULT_PORT}]"
)
@click.option("--allow", multiple=True, metavar="ID", help="Admit only these sites. Repeat it for each.")
@click.option(
    "--idle-timeout",
    type=click.FloatRange(1, 86_400),
    default=60,
    show_default=True,
    help="Hang up after this many seconds without even a heartbeat.",
)
@click.option(
    "--predict", type=PATH, metavar="RUN", help="Relay a joint prediction for a vertical run's parties."
)
@reading_options
@certs_option
@out_option
@json_option
def serve(
    job_file: Path | None,
    host: str,
    port: int | None,
    allow: tuple[str, ...],
    idle_timeout: float,
    predict: Path | None,
    encoding: str | None,
    sheet: str | None,
    certs: Path,
    out: Path | None,
    as_json: bool,
    **flags: tuple[str, ...],
) -> None:
    """Coordinate a federation. The server holds no site's data.

    The same command resumes a run that was stopped or crashed.
    """
    settings = one_job(job_file, flags)
    if unused := [name for name in EXPERIMENT_ONLY if settings.pop(name, None)]:
        click.echo(f"These sites are real, so the job file's {', '.join(unused)} will not apply.", err=True)
    job = make_job(settings)
    if job.method == POOLED or (job.vertical and job.clients == 1):
        raise Refused(
            f"--method {job.method} needs the rows in one place, so it runs only in bench and simulate."
        )
    allowed = set(map(site_id, allow))
    if allowed and len(allowed) < (job.quorum or job.clients):
        raise Refused(
            f"--allow names {plural(len(allowed), 'site')}, so --clients {job.clients} can never join."
        )

    from fedcore.identity.register import Register
    from fedcore.launch import server
    from fedcore.net.listener import Limits
    from fedcore.tables import Reading

    issued = Register.read(certs).server
    in_files = Address.parse(issued) if issued else Address()
    address = Address(host, in_files.port if port is None else port)
    venue = server.Venue(address=address, certs=certs, out=out, allowed=allowed, limits=Limits(idle_timeout))
    if predict:
        if settings:
            raise Refused("--predict takes the job from the run's folder. Leave out the job's options.")
        return _relay_prediction(predict, venue)
    with PlainDisplay(), offering_fix(settings):
        plan = server.plan_to_serve(settings, Reading(encoding=encoding, sheet=sheet))
    job = plan.job
    with display_for(job, lambda bound: _how_to_join(job, bound, in_files, certs)) as display:
        summary = server.serve(plan, venue, display.show)
    click.echo(describe_result(summary), err=True)
    if as_json:
        click.echo(json.dumps(summary))
    server.insist_on_learning(summary)


def _relay_prediction(run: Path, venue: "Venue") -> None:
    from fedcore.launch.server import serve_predictions

    def instruct(bound: Address, parties: Sequence[str]) -> None:
        display.say(f"Serving on {bound}. Each of the parties {listing(parties)} now runs:")
        display.say(f"  {program()} predict ITS-FOLDER ITS-FILE --server {bound}")

    def show(event: Mapping[str, Any]) -> None:
        display.say(describe_trouble(event) or f"Party {event['site']} joined.")

    with PlainDisplay() as display:
        rows = serve_predictions(run, venue, show, instruct)
        display.say(f"The label holder has predictions for the {plural(rows, 'row')} that all parties have.")


def _how_to_join(job: Job, bound: Address, in_files: Address, certs: Path) -> list[str]:
    options: dict[str, object] = {}
    if bound.is_loopback:
        advice = f"Waiting for {plural(job.clients, 'site')}. In other terminals, from this folder:"
        options |= {"server": bound} if bound != in_files else {}
        options |= {"certs": certs} if certs != Path("certs") else {}
        sites = [{"id": number, **options} for number in range(1, min(job.clients, EXAMPLES_SHOWN) + 1)]
    else:
        advice = (
            f"Waiting for {plural(job.clients, 'site')}. Each needs its own file, from "
            f"`{program()} certs issue --id NAME`, and then joins with:"
        )
        if in_files.is_loopback or in_files.port != bound.port:
            options["server"] = Address("THIS-HOST" if in_files.is_loopback else in_files.host, bound.port)
        sites = [{"certs": "site-NAME.pem", **options}]
    files = job.site_files()
    if job.model == EXTERNAL:
        keywords = [
            ", ".join(f"{k}={v if k == 'id' else repr(str(v))}" for k, v in (site | files).items())
            for site in sites
        ]
        lines = [
            f"with fedcore.join(model, {text}, examples=len(dataset)) as rounds: ..." for text in keywords
        ]
    else:
        if split_data(job.data)[0] not in GENERATED:
            files["data"] = "ITS-FILE" if sites_bring_their_own(job.data) else job.data
        if job.vertical:
            files["key"] = job.key or "ITS-KEY-COLUMN"
        words = [[word for k, v in (site | files).items() for word in (flag(k), str(v))] for site in sites]
        lines = [shlex.join([program(), "join", *some]) for some in words]
    more = [f"... up to id {job.clients}"] if bound.is_loopback and job.clients > len(sites) else []
    return [advice, *(f"  {line}" for line in lines + more)]
