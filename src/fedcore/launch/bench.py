"""A whole federation on this machine: the server here, and its sites in other processes, over mutual TLS."""

import asyncio
import logging
import multiprocessing
import os
import threading
from multiprocessing.process import BaseProcess
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from typing import Any, NamedTuple

from fedcore.client.choices import SiteChoices, pick_device
from fedcore.data import Holding
from fedcore.data.population import Population
from fedcore.defaults import sites_bring_their_own
from fedcore.errors import FedcoreError, Refused
from fedcore.identity.authority import provide_local
from fedcore.identity.credentials import site_credentials
from fedcore.identity.names import Address, site_ids
from fedcore.job import EXTERNAL, POOLED, Job
from fedcore.launch.cores import share_cores
from fedcore.launch.processes import CONTEXT
from fedcore.launch.server import Venue, serve
from fedcore.launch.site import BuiltInSite
from fedcore.launch.speeds import seconds_per_row
from fedcore.net.dialling import Route
from fedcore.net.link import Link
from fedcore.net.listener import allow_open_files
from fedcore.programs.plan import Plan
from fedcore.runs import Listener
from fedcore.text import summarise

MOST_PROCESSES = 16


class _Member(NamedTuple):
    site: str
    holding: Holding
    seconds_per_row: float


def check_job(job: Job) -> None:
    if job.model == EXTERNAL:
        raise Refused(
            "bench runs the sites itself, so it cannot take --model external. Use serve and fedcore.join."
        )
    if sites_bring_their_own(job.data):
        raise Refused("bench runs the sites itself, so it needs their data. Give --data a path.")
    pick_device(job.device)
    seconds_per_row(job)


def bench(
    plan: Plan, population: Population, certs: Path, out: Path | None, workers: int | None, listener: Listener
) -> dict[str, Any]:
    job = plan.job
    sites, speeds = site_ids(population.names), seconds_per_row(job)
    provide_local(certs, sites, hosts=[])
    for site in sites:
        site_credentials(certs, site)
    pooled = population.pooled() if job.method == POOLED else None
    count = 1 if pooled else min(job.clients, workers or MOST_PROCESSES)
    errors: SimpleQueue[FedcoreError] = CONTEXT.SimpleQueue()
    processes: list[BaseProcess] = []

    def start(first: int, address: Address, folder: Path) -> None:
        group = [
            _Member(
                sites[share],
                pooled[share] if pooled else population.holding(share),
                0 if pooled else speeds[share],
            )
            for share in range(first, job.clients, count)
        ]
        process = CONTEXT.Process(target=_host_sites, args=(job, group, address, certs, folder, errors))
        process.start()
        processes.append(process)

    async def run_sites(address: Address, folder: Path) -> None:
        for first in range(count):
            start(first, address, folder)
        while errors.empty():
            if crashed := [process.exitcode for process in processes if process.exitcode]:
                raise FedcoreError(
                    f"A site's process died with status {crashed[0]}. Run the same command to resume."
                )
            await asyncio.sleep(0.1)
        raise errors.get()

    try:
        return serve(plan, Venue(address=Address(port=0), certs=certs, out=out), listener, run_sites)
    finally:
        for process in processes:
            process.kill()
            process.join()


def _host_sites(
    job: Job,
    members: list[_Member],
    address: Address,
    certs: Path,
    folder: Path,
    errors: "SimpleQueue[FedcoreError]",
) -> None:
    logging.disable()  # the server reports what happens to the sites
    share_cores(
        1 if job.method == POOLED else job.clients
    )  # not by processes: the number of threads shows in a model's last bits
    allow_open_files(2 * len(members) + 256)
    choices = SiteChoices(model=job.model, local=job.local, partition=job.partition)

    def take_part(site: str, holding: Holding, speed: float) -> None:
        try:
            link = Link(Route(site, certs, address, address.host))
            BuiltInSite(link, choices, lambda *_: holding, folder, seconds_per_row=speed).take_part()
        except Refused as error:
            errors.put(Refused(f"Site {site}: {error}"[:2000]))
        except Exception as error:
            cause = f" {summarise(error.__cause__)}" if error.__cause__ else ""
            errors.put(FedcoreError(f"{error}{cause}"[:2000]))

    for member in members:
        threading.Thread(target=take_part, args=member, daemon=True).start()
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()  # never outlive the server, however it ends
    os._exit(0)
