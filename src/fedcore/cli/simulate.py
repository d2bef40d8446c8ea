from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedcore.cli.comparing import grid_values, repeat_options, report
from fedcore.cli.display import PlainDisplay, SimulationDisplay
from fedcore.cli.options import job_options, json_option, offering_fix, out_option, reading_options
from fedcore.errors import FedcoreError
from fedcore.job import Job

if TYPE_CHECKING:
    from fedcore.runs.folder import Listener


@click.command()
@job_options()
@repeat_options(workers="Threads or processes here. No result depends on it.  [default: one for each core]")
@click.option(
    "--cluster", multiple=True, metavar="ADDRESS", help="A Dask scheduler, such as tcp://host:8786."
)
@reading_options
@out_option
@json_option
def simulate(
    job_file: Path | None,
    encoding: str | None,
    sheet: str | None,
    out: Path | None,
    as_json: bool,
    **flags: tuple[str, ...],
) -> None:
    """Run a job on a virtual clock: repeatable, and with any number of clients.

    Repeat an option to compare: --mode sync --mode semi-async --seeds 5 --goal 0.9.
    """
    values, repeats = grid_values(job_file, flags)

    from fedcore.launch.comparison import check_simulation, simulate_grid
    from fedcore.launch.grid import Grid
    from fedcore.tables import Reading

    with PlainDisplay():
        grid = Grid(
            values, repeats.seeds, Reading(encoding=encoding, sheet=sheet), check_simulation, offering_fix
        )
    grid.place(out, simulated=True)
    try:
        report(simulate_grid(grid, repeats.workers, repeats.cluster, _watch), grid, as_json)
    except KeyboardInterrupt:
        done = f"{len(grid.summaries)} of {len(grid.cells)}"
        raise FedcoreError(f"Stopped, with {done} runs finished. The same command does the rest.") from None


@contextmanager
def _watch(job: Job) -> Iterator["Listener"]:
    with SimulationDisplay(job) as display:
        yield display.show
