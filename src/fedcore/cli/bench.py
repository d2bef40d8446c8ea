import itertools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from fedcore.cli.display import PlainDisplay, display_for
from fedcore.cli.options import (
    certs_option,
    given_values,
    job_options,
    json_option,
    offering_fix,
    out_option,
    reading_options,
)
from fedcore.cli.wording import describe_result, results_table
from fedcore.errors import Refused
from fedcore.job import EXPERIMENT_CLIENTS, make_job
from fedcore.launch.processes import warm_up


@click.command()
@job_options()
@click.option(
    "--workers", type=click.IntRange(1), metavar="N", help="Processes for the sites.  [default: up to 16]"
)
@reading_options
@certs_option
@out_option
@json_option
def bench(
    job_file: Path | None,
    workers: int | None,
    encoding: str | None,
    sheet: str | None,
    certs: Path,
    out: Path | None,
    as_json: bool,
    **flags: tuple[str, ...],
) -> None:
    """Run a server and its sites on this machine, as processes over mutual TLS, and report.

    Repeat an option to compare: --mode sync --mode async.
    """
    values = given_values(job_file, flags)
    grid = [dict(zip(values, choice, strict=True)) for choice in itertools.product(*values.values())]
    varied = [name for name, given in values.items() if len(given) > 1]
    for settings in grid:
        make_job(settings)
    warm_up(make_job(grid[0]))

    from fedcore.data.population import Shelf
    from fedcore.launch import bench as launch
    from fedcore.launch.server import insist_on_learning
    from fedcore.launch.speeds import DEFAULT_SPEEDS
    from fedcore.programs.plan import make_plan
    from fedcore.runs.claim import finished_summary, objection
    from fedcore.tables import Reading

    cells, shelf = [], Shelf(Reading(encoding=encoding, sheet=sheet))
    for settings in grid:  # refuse any cell before the first one runs
        launch.check_job(make_job(settings))
        with PlainDisplay(), offering_fix(settings):
            shared = shelf.open(make_job(settings))
            job = shared.complete({"speeds": DEFAULT_SPEEDS} | settings, EXPERIMENT_CLIENTS)
            make_plan(job)
            shared.divide(job)
        folder = out / _folder_name(settings, varied) if out and varied else out
        earlier = finished_summary(job, folder) if folder else None
        if folder and not earlier and (problem := objection(job, folder)):
            raise Refused(f"{folder} {problem}. Choose another --out.")
        cells.append((job, folder, earlier))
    if all(earlier for *_, earlier in cells):
        raise Refused(f"{out} holds a finished run. Choose another --out.")

    summaries = []
    for job, folder, summary in cells:
        if summary is None:  # otherwise it is the finished part of an interrupted comparison
            with display_for(job, lambda _: [], quiet_joins=True) as display:
                summary = launch.bench(
                    make_plan(job), shelf.open(job).divide(job), certs, folder, workers, display.show
                )
            click.echo(describe_result(summary), err=True)
        summaries.append(summary)
        if as_json:
            click.echo(json.dumps(summary))
    click.echo(results_table(summaries, varied or ["mode"]), err=as_json)
    for summary in summaries:
        insist_on_learning(summary)


def _folder_name(settings: Mapping[str, Any], varied: list[str]) -> str:
    return re.sub(r"[^\w.=,-]", "_", ",".join(f"{name}={settings[name]}" for name in varied))
