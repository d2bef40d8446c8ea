import shlex
from functools import partial
from pathlib import Path

import click

from fedcore.cli.display import PlainDisplay
from fedcore.cli.options import PATH, job_options, offering_fix, one_job, program, reading_options
from fedcore.cli.wording import table
from fedcore.completion import make_job
from fedcore.errors import FedcoreError, Refused
from fedcore.job import DATA_OPTIONS, EXPERIMENT_CLIENTS, Job
from fedcore.text import printable, suggest

SITES_SHOWN = 20


@click.group()
def data() -> None:
    """Download a public set, or split a set into one folder for each client."""


@data.command()
@click.argument("name", required=False)
@click.option("--out", type=PATH, help="The folder for its files.  [default: data/NAME]")
@click.option("--mirror", metavar="URL", help="Fetch the same files from this address instead.")
def fetch(name: str | None, out: Path | None, mirror: str | None) -> None:
    """Download a set, or say how to get it. Without a name, list them."""
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TaskID, TextColumn

    from fedcore.data import fetching

    if name is None:
        rows = [
            [key, "download" if s.downloads else "by hand", s.credit] for key, s in fetching.SOURCES.items()
        ]
        click.echo(table(rows, left=3))
        return
    if not (source := fetching.SOURCES.get(name.lower())):
        raise Refused(f"There is no set '{name}'. {suggest(name, fetching.SOURCES)}")
    if not source.downloads:
        raise Refused(
            f"fedcore cannot download {name}. {source.directions} Then use --data {source.format}:FOLDER."
        )
    folder, paths = out or Path("data", name.lower()), []
    with Progress(
        TextColumn("{task.description}"), BarColumn(), DownloadColumn(), console=Console(stderr=True)
    ) as bars:

        def advance(bar: TaskID, done: int, size: int | None) -> None:
            bars.update(bar, completed=done, total=size)

        for download in source.downloads:
            bar = bars.add_task(download.name, total=None)
            paths.append(fetching.fetch(download, folder, mirror, partial(advance, bar)))
            advance(bar, paths[-1].stat().st_size, paths[-1].stat().st_size)
    spec = shlex.quote(f"{source.format}:{paths[0] if len(paths) == 1 else folder}")
    click.echo(
        printable(f"Checksums are right. Credit: {source.credit}. Use it with --data {spec}"), err=True
    )


@data.command()
@job_options(without=Job.model_fields.keys() - DATA_OPTIONS)
@click.option("--out", type=PATH, default=Path("clients"), show_default=True, help="A new or empty folder.")
@reading_options
def split(
    job_file: Path | None, out: Path, encoding: str | None, sheet: str | None, **flags: tuple[str, ...]
) -> None:
    """Write Client_01, Client_02, ..., and a job.toml that serves them."""
    from fedcore.data.population import SharedSet
    from fedcore.data.splitting import write_folders
    from fedcore.tables import Reading

    settings = one_job(job_file, flags)
    if out.is_file() or (out.exists() and any(out.iterdir())):
        raise Refused(f"{out} is not empty. Choose another --out.")
    with PlainDisplay(), offering_fix(settings):
        shared = SharedSet(make_job(settings), Reading(encoding=encoding, sheet=sheet), unlabelled=True)
        population = shared.divide(shared.complete(settings, EXPERIMENT_CLIENTS))
        try:
            written = write_folders(out, population)
        except OSError as error:
            raise FedcoreError(f"Cannot write in {out}: {error.strerror}. Choose another --out.") from None
    rows = [
        [folder.name, name if not name.isdecimal() else "", f"{count:,} rows"]
        for folder, name, count in written
    ]
    more = f"\n... and {len(rows) - SITES_SHOWN:,} more" if len(rows) > SITES_SHOWN else ""
    click.echo(table(rows[:SITES_SHOWN], left=2) + more)
    serve = shlex.join([program(), "serve", str(out / "job.toml")])
    join = shlex.join([program(), "join", "--id", "1", "--data", str(written[0][0])])
    click.echo(f"\nRun `{printable(serve)}`, and at each site a command like `{printable(join)}`.", err=True)
