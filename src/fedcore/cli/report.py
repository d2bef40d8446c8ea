import hashlib
from pathlib import Path

import click

from fedcore.cli.options import PATH
from fedcore.errors import Refused
from fedcore.runs.claim import EVENTS, REPORT, RUNS
from fedcore.text import natural_order, printable


@click.command()
@click.argument("folders", metavar="RUN...", type=PATH, nargs=-1, required=True)
@click.option(
    "--out", type=PATH, help="A folder, or an .html file.  [default: the run's folder; else under runs/]"
)
def report(folders: tuple[Path, ...], out: Path | None) -> None:
    """Write the report of a run, finished or not, or compare several. A folder may hold many runs."""
    named = list(
        {path.resolve(): path for path in (f.parent if f.is_file() else f for f in folders)}.values()
    )
    runs = list({run.resolve(): run for folder in named for run in _runs_in(folder)}.values())
    digest = hashlib.sha256(repr([run.resolve() for run in runs]).encode()).hexdigest()[:10]
    out = out or (named[0] if len(named) == 1 else RUNS / f"report-{digest}")
    page = out if out.suffix.lower() == ".html" else out / REPORT
    if (
        page.name == REPORT
        and (page.parent / EVENTS).exists()
        and [r.resolve() for r in runs] != [page.parent.resolve()]
    ):
        raise Refused(f"{page} is another run's report. Choose another --out.")

    from fedcore.report.comparison import write_comparison
    from fedcore.report.page import check_replaceable
    from fedcore.report.single import write_report

    check_replaceable(page)
    click.echo(
        printable(str(write_report(runs[0], page) if len(runs) == 1 else write_comparison(runs, page)))
    )


def _runs_in(folder: Path) -> list[Path]:
    logs = list(folder.glob(EVENTS)) or sorted(
        folder.glob(f"*/{EVENTS}"), key=lambda p: natural_order(p.parent.name)
    )
    if not logs:
        raise Refused(f"There is no run in {folder}. Name a folder that has {EVENTS}, or a folder of those.")
    return [log.parent for log in logs]
