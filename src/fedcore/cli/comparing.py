"""What the commands that compare runs share."""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import click

from fedcore.cli.options import Command, given_values
from fedcore.cli.wording import describe_result, table
from fedcore.completion import make_job
from fedcore.errors import FedcoreError
from fedcore.results import results_rows
from fedcore.settings import Repeats
from fedcore.text import printable


def repeat_options(workers: str) -> Callable[[Command], Command]:
    seeds = click.option("--seeds", multiple=True, metavar="N", help="Run each setting with this many seeds.")
    processes = click.option("--workers", multiple=True, metavar="N", help=workers)
    return lambda command: seeds(processes(command))


def grid_values(
    job_file: Path | None, flags: Mapping[str, tuple[str, ...]]
) -> tuple[dict[str, list[Any]], Repeats]:
    """A slip of the pen is refused here, before torch is imported."""
    values = given_values(job_file, flags)
    repeats = Repeats.take_from(values)
    for name in values:
        for value in values[name]:
            make_job({key: given[0] for key, given in values.items()} | {name: value})
    return values, repeats


def report(cells: Iterable[Any], grid: Any, as_json: bool) -> None:
    """Show each run as it ends, and then the table. JSON comes in the grid's order, whichever ends first."""
    from fedcore.launch.server import insist_on_learning

    printed = 0
    for cell in cells:
        count = printable(f"[{len(grid.summaries)}/{len(grid.cells)}] {cell.name}: ") if cell.name else ""
        click.echo(count + describe_result(cell.summary), err=True)
        while as_json and printed < len(grid.cells) and grid.cells[printed].summary:
            click.echo(json.dumps(grid.cells[printed].summary))
            printed += 1
    names = [name for name in grid.varied if name != "seed"] or ["mode"]
    click.echo(table(results_rows(grid.summaries, names), left=len(names)), err=as_json)
    if page := grid.write_report():
        click.echo(printable(f"The comparison is in {page}"), err=True)
    for summary in grid.summaries:
        insist_on_learning(summary)
    if len(grid.cells) == 1 and grid.summaries[0]["stopped"]:
        raise FedcoreError("The run stopped early. Its scores are those of the last good model.")
