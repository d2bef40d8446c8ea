"""What the commands that compare runs share."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click

from fedcore.cli.options import Command, given_values
from fedcore.cli.wording import describe_result, size, table
from fedcore.errors import FedcoreError
from fedcore.job import make_job
from fedcore.launch.results import SCORES_SHOWN, Summary, over_seeds, spread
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
    click.echo(results_table(grid.summaries, grid.varied), err=as_json)
    for summary in grid.summaries:
        insist_on_learning(summary)
    if len(grid.cells) == 1 and grid.summaries[0]["stopped"]:
        raise FedcoreError("The run stopped early. Its scores are those of the last good model.")


class Measure(NamedTuple):
    key: str
    heading: str
    show: Callable[[float], str]
    with_deviation: bool = False


def _seconds(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:,.0f} s"


MEASURES = [
    *(Measure(key, key, "{:.3f}".format, True) for key in SCORES_SHOWN),
    Measure("time_to_goal", "to goal", _seconds, True),
    Measure("bytes_to_goal", "bytes to goal", size, True),
    Measure("virtual_seconds", "virtual time", _seconds, True),
    Measure("seconds", "time", _seconds),
    Measure("round_seconds", "per round", _seconds),
    Measure("updates", "updates", "{:,.0f}".format),
    Measure("rejected", "rejected", "{:,.0f}".format),
    Measure("bytes_up", "up", size),
    Measure("bytes_down", "down", size),
]


def results_table(summaries: Sequence[Summary], varied: Sequence[str]) -> str:
    """A column that no run has a figure for is left out, unless it is about a goal that was set."""
    names, has_goal = [name for name in varied if name != "seed"] or ["mode"], summaries[0]["job"]["goal"]
    shown = [m for m in MEASURES if any(s.get(m.key) for s in summaries) or (has_goal and "goal" in m.key)]
    rows = [[*names, *(measure.heading for measure in shown)]]
    for values, runs in over_seeds(summaries, names).items():
        settings = ["none" if value is None else str(value) for value in values]
        rows.append([*settings, *(_cell(runs, measure) for measure in shown)])
    return table(rows, left=len(names))


def _cell(runs: Sequence[Summary], measure: Measure) -> str:
    """A mean of only some runs, such as those that reached the goal, says of how many."""
    if not (found := spread(runs, measure.key)):
        return "-"
    text = measure.show(found.mean)
    if measure.with_deviation and found.deviation is not None:
        text += f" \N{PLUS-MINUS SIGN} {measure.show(found.deviation)}"
    return text + (f" ({found.runs} of {len(runs)})" if found.runs < len(runs) else "")
