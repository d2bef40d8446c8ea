from collections.abc import Iterator
from pathlib import Path

import click

from fedcore.cli.comparing import grid_values, repeat_options, report
from fedcore.cli.display import PlainDisplay, display_for
from fedcore.cli.options import (
    certs_option,
    job_options,
    json_option,
    offering_fix,
    out_option,
    reading_options,
)
from fedcore.completion import make_job
from fedcore.job import SIMULATION_ONLY
from fedcore.launch.processes import warm_up


@click.command()
@job_options(without=SIMULATION_ONLY)
@repeat_options(workers="Processes for the sites.  [default: up to 16]")
@reading_options
@certs_option
@out_option
@json_option
def bench(
    job_file: Path | None,
    encoding: str | None,
    sheet: str | None,
    certs: Path,
    out: Path | None,
    as_json: bool,
    **flags: tuple[str, ...],
) -> None:
    """Run a server and its sites on this machine, as processes over mutual TLS, and report.

    Repeat an option to compare: --mode sync --mode async --seeds 5.
    """
    values, repeats = grid_values(job_file, flags)
    warm_up(make_job({name: given[0] for name, given in values.items()}))

    from fedcore.launch import bench as launch
    from fedcore.launch.grid import Cell, Grid
    from fedcore.tables import Reading

    with PlainDisplay():
        grid = Grid(
            values, repeats.seeds, Reading(encoding=encoding, sheet=sheet), launch.check_job, offering_fix
        )
    grid.place(out, simulated=False)

    def run_each() -> Iterator[Cell]:
        for cell in grid.cells:
            if cell.summary is None:  # otherwise it is the finished part of an interrupted comparison
                population = grid.population(cell)
                with display_for(cell.job, lambda _: [], quiet_joins=True) as display:
                    cell.summary = launch.bench(population, certs, cell.folder, repeats.workers, display.show)
            yield cell

    report(run_each(), grid, as_json)
