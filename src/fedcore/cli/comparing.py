"""What the commands that compare runs share."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from fedcore.cli.options import Command, given_values
from fedcore.cli.wording import describe_result, size, table
from fedcore.errors import FedcoreError
from fedcore.job import Repeats, make_job
from fedcore.launch.results import SCORES_SHOWN, Summary, over_seeds, spread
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


def results_table(summaries: Sequence[Summary], varied: Sequence[str]) -> str:
    names = [name for name in varied if name != "seed"] or ["mode"]
    groups, first = over_seeds(summaries, names), summaries[0]
    is_virtual, score = first["virtual_seconds"] is not None, "{:.3f}".format
    measures: dict[str, tuple[str, Callable[[float], str]]] = {
        **{key: (key, score) for key in SCORES_SHOWN if spread(summaries, key)},
        **(
            {"to goal": ("time_to_goal", _seconds), "bytes to goal": ("bytes_to_goal", size)}
            if first["job"]["goal"]
            else {}
        ),
        **({"virtual time": ("virtual_seconds", _seconds)} if is_virtual else {}),
        "time": ("seconds", _seconds),
        **({} if is_virtual else {"per round": ("round_seconds", _seconds)}),
        "updates": ("updates", "{:,.0f}".format),
        **({"rejected": ("rejected", "{:,.0f}".format)} if any(s["rejected"] for s in summaries) else {}),
        "up": ("bytes_up", size),
        "down": ("bytes_down", size),
    }
    rows = [
        [
            *("none" if value is None else str(value) for value in values),
            *(_cell(runs, *measure) for measure in measures.values()),
        ]
        for values, runs in groups.items()
    ]
    return table([[*names, *measures], *rows], left=len(names))


def _seconds(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:,.0f} s"


def _cell(runs: Sequence[Summary], key: str, show: Callable[[float], str]) -> str:
    """A mean of only some runs, such as those that reached the goal, says of how many."""
    if not (found := spread(runs, key)):
        return "-"
    varies = found.deviation is not None and key not in (
        "seconds",
        "round_seconds",
        "updates",
        "bytes_up",
        "bytes_down",
    )
    deviation = f" \N{PLUS-MINUS SIGN} {show(found.deviation or 0)}" if varies else ""
    return (
        show(found.mean) + deviation + (f" ({found.runs} of {len(runs)})" if found.runs < len(runs) else "")
    )
