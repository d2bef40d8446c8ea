"""Running one job on the virtual clock."""

import itertools
import statistics
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fedcore.data.population import ByColumns, Population
from fedcore.identity.names import site_ids
from fedcore.launch.outputs import run_folder
from fedcore.programs.federation import federate
from fedcore.programs.logbook import Logbook, Program
from fedcore.programs.plan import make_plan
from fedcore.programs.run import Run
from fedcore.randomness import derive_seed
from fedcore.runs.folder import EVENTS_FORMAT, Event, Listener, RunFolder
from fedcore.sim.parties import VirtualParties
from fedcore.sim.port import VirtualPort, run_to_end
from fedcore.sim.sites import VirtualSites
from fedcore.vertical.plan import make_vertical_plan
from fedcore.vertical.program import VerticalRun


def simulate_job(
    population: Population, out: Path | None, workers: int, cluster: str | None, listener: Listener
) -> dict[str, Any]:
    job, moments = population.job, []

    def listen(event: Event) -> None:
        if event["event"] in ("started", "round"):  # wall time stays out of the events, which must repeat
            moments.append((time.monotonic(), event.get("round", 0)))
        listener(event)

    threads, port = torch.get_num_threads(), VirtualPort()
    torch.set_num_threads(1)  # the number of threads shows in a result's last bits
    try:
        with (
            torch.random.fork_rng(devices=[]),
            run_folder(job, out, listen, fresh=True) as folder,
            _program(population, folder, port, workers, cluster) as (run, program),
        ):
            run.log("simulating", format=EVENTS_FORMAT)
            summary = run_to_end(program())
            rounds = [
                (end - start) / (last - first) for (start, first), (end, last) in itertools.pairwise(moments)
            ]
            summary |= {
                "seconds": time.monotonic() - moments[0][0],
                "virtual_seconds": summary["seconds"],
                "round_seconds": statistics.median(rounds)
                if rounds and summary["round_seconds"] is not None
                else None,
            }
            folder.save_summary(summary)
            return summary
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _program(
    population: Population, folder: RunFolder, port: VirtualPort, workers: int, cluster: str | None
) -> Iterator[tuple[Logbook, Program]]:
    job, names = population.job, site_ids(population.names)
    nonce = derive_seed(job.seed, "run") >> 1
    if isinstance(population, ByColumns):
        VirtualParties(port, population, names, folder.path)
        vertical = VerticalRun(make_vertical_plan(job), folder, port, nonce)
        yield vertical, vertical.conduct
        return
    with closing(VirtualSites(port, population, names, workers, cluster, folder)) as sites:
        plan = make_plan(job, names=names, command="simulate")
        run = Run(plan, folder, port, nonce, lambda: sites.identities("server", hosts=["localhost"]))
        yield run, partial(federate, run)
