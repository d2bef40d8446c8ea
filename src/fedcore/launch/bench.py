"""A whole federation on this machine: the server here, and its sites in other processes, over mutual TLS."""

import asyncio
import logging
import multiprocessing
import os
import threading
from collections.abc import Mapping
from multiprocessing.process import BaseProcess
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from typing import Any

from fedcore.client.worker import SiteChoices, pick_device
from fedcore.errors import FedcoreError, Refused
from fedcore.identity.authority import provide_local
from fedcore.identity.credentials import site_credentials
from fedcore.identity.names import Address
from fedcore.job import EXTERNAL, Job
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


def check_job(job: Job) -> None:
    if job.model == EXTERNAL:
        raise Refused(
            "bench runs the sites itself, so it cannot take --model external. Use serve and fedcore.join."
        )
    pick_device(job.device)
    seconds_per_row(job)


def bench(
    plan: Plan, certs: Path, out: Path | None, workers: int | None, listener: Listener
) -> dict[str, Any]:
    job = plan.job
    speeds = {str(number): seconds for number, seconds in enumerate(seconds_per_row(job), start=1)}
    provide_local(certs, speeds, hosts=[])
    for site in speeds:
        site_credentials(certs, site)
    count = min(job.clients, workers or MOST_PROCESSES)
    groups = [dict(list(speeds.items())[first::count]) for first in range(count)]
    errors: SimpleQueue[str] = CONTEXT.SimpleQueue()
    processes: list[BaseProcess] = []

    async def run_sites(address: Address) -> None:
        for group in groups:
            arguments = (job, group, address, certs, errors)
            processes.append(CONTEXT.Process(target=_host_sites, args=arguments))
            processes[-1].start()
        while errors.empty():
            if crashed := [process.exitcode for process in processes if process.exitcode]:
                raise FedcoreError(
                    f"A site's process died with status {crashed[0]}. Run the same command to resume."
                )
            await asyncio.sleep(0.1)
        raise FedcoreError(errors.get())

    try:
        return serve(plan, Venue(address=Address(port=0), certs=certs, out=out), listener, run_sites)
    finally:
        for process in processes:
            process.kill()
            process.join()


def _host_sites(
    job: Job,
    speeds: Mapping[str, float],
    address: Address,
    certs: Path,
    errors: "SimpleQueue[str]",
) -> None:
    logging.disable()  # the server reports what happens to the sites
    share_cores(job.clients)  # not by processes: the number of threads shows in a model's last bits
    allow_open_files(2 * len(speeds) + 256)
    choices = SiteChoices(model=job.model, local=job.local, partition=job.partition)

    def take_part(site: str) -> None:
        try:
            link = Link(Route(site, certs, address, address.host))
            BuiltInSite(link, choices, seconds_per_row=speeds[site]).take_part()
        except Exception as error:
            cause = f" {summarise(error.__cause__)}" if error.__cause__ else ""
            errors.put(f"{error}{cause}"[:2000])

    for site in speeds:
        threading.Thread(target=take_part, args=(site,), daemon=True).start()
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()  # never outlive the server, however it ends
    os._exit(0)
