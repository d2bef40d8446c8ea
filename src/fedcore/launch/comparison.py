"""Simulating a grid: here, in other processes or on a cluster."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing
from pathlib import Path

from fedcore.client.choices import pick_device
from fedcore.data.population import SharedSet
from fedcore.errors import FedcoreError
from fedcore.job import Job
from fedcore.launch.cores import available_cores
from fedcore.launch.experiment import check_experiment
from fedcore.launch.grid import Cell, Grid, Summary
from fedcore.launch.simulation import simulate_job
from fedcore.randomness import TORCH_GENERATOR
from fedcore.runs.claim import JOB, LOCK, SUMMARY
from fedcore.runs.folder import Listener, RunFolder
from fedcore.sim.pools import Cluster, Processes


def check_simulation(job: Job) -> None:
    check_experiment(job, "simulate")


def simulate_grid(
    grid: Grid,
    workers: int | None,
    cluster: str | None,
    watch: Callable[[Job], AbstractContextManager[Listener]],
) -> Iterator[Cell]:
    """Yields each cell when it has its summary. Whole cells go to the workers, unless there are too few."""
    workers = workers or available_cores()
    yield from (cell for cell in grid.cells if cell.summary)
    by_set: dict[object, list[Cell]] = {}
    for cell in (cell for cell in grid.cells if not cell.summary):
        by_set.setdefault(grid.shelf.key(cell.job), []).append(cell)
    for cells in by_set.values():
        on_cpu = all(pick_device(cell.job.device).type == "cpu" for cell in cells)
        if len(cells) > 1 and (cluster or (1 < workers <= len(cells) and on_cpu)):
            yield from _elsewhere(cells, grid.shelf.open(cells[0].job), workers, cluster)
            continue
        for cell in cells:
            with watch(cell.job) as listener:
                cell.summary = simulate_job(grid.population(cell), cell.folder, workers, cluster, listener)
            yield cell


def _elsewhere(cells: list[Cell], shared: SharedSet, workers: int, cluster: str | None) -> Iterator[Cell]:
    """A cell that fails does not stop the others."""
    failure = None
    with closing(Cluster(shared, cluster) if cluster else Processes(shared, workers)) as pool:
        futures = {pool.submit(_run_cell, cell.job): cell for cell in cells}
        for future in pool.as_completed(futures):
            cell = futures.pop(future)
            try:
                cell.summary = _keep(cell, *pool.result(future))
            except FedcoreError as error:
                failure = failure or type(error)(f"{cell.name}: {error}")
            else:
                yield cell
    if failure:
        raise failure


def _run_cell(shared: SharedSet, job: Job) -> tuple[Summary, dict[str, bytes]]:
    """The worker may share no disk with the caller, so the run's files travel back."""
    logging.getLogger("fedcore").setLevel(logging.ERROR)
    with TORCH_GENERATOR, tempfile.TemporaryDirectory() as scratch:  # a worker may have several threads
        folder = Path(scratch)
        summary = simulate_job(shared.divide(job), folder, 1, None, lambda _: None)
        files = [
            file for file in folder.rglob("*") if file.is_file() and file.name not in (JOB, LOCK, SUMMARY)
        ]
        return summary, {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def _keep(cell: Cell, summary: Summary, files: dict[str, bytes]) -> Summary:
    with RunFolder(cell.job, cell.folder, lambda _: None, fresh=True) as folder:
        for name, content in files.items():
            folder.save_file(name, content)
        summary["folder"] = str(folder.path)
        folder.save_summary(summary)
    return summary
