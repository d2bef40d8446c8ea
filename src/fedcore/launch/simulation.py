"""Running one job on the virtual clock."""

import itertools
import statistics
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from fedcore.data.population import Population
from fedcore.identity.names import site_ids
from fedcore.launch.outputs import run_folder
from fedcore.programs.federation import federate
from fedcore.programs.plan import make_plan
from fedcore.programs.run import Run
from fedcore.randomness import derive_seed
from fedcore.runs.folder import EVENTS_FORMAT, Event, Listener
from fedcore.sim.port import VirtualPort, run_to_end
from fedcore.sim.sites import VirtualSites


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
        names = site_ids(population.names)
        with (
            torch.random.fork_rng(devices=[]),
            run_folder(job, out, listen, fresh=True) as folder,
            closing(VirtualSites(port, population, names, workers, cluster, folder)) as sites,
        ):
            plan, nonce = make_plan(job, names=names, command="simulate"), derive_seed(job.seed, "run") >> 1
            run = Run(plan, folder, port, nonce, lambda: sites.identities("server", hosts=["localhost"]))
            run.log("simulating", format=EVENTS_FORMAT)
            summary = run_to_end(federate(run))
            rounds = [
                (end - start) / (last - first) for (start, first), (end, last) in itertools.pairwise(moments)
            ]
            summary |= {
                "seconds": time.monotonic() - moments[0][0],
                "virtual_seconds": summary["seconds"],
                "round_seconds": statistics.median(rounds) if rounds and not plan.hides_cohorts else None,
            }
            folder.save_summary(summary)
            return summary
    finally:
        torch.set_num_threads(threads)
