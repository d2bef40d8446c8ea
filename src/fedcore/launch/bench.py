"""A whole federation on this machine: the server here, and its sites in other processes, over mutual TLS."""

import asyncio
import logging
import multiprocessing
import os
import threading
from functools import partial
from multiprocessing.process import BaseProcess
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from typing import Any, NamedTuple

from fedcore.attacks import attack_of
from fedcore.client.choices import Offer, SiteChoices
from fedcore.data import Holding
from fedcore.data.columnwise import ROW_KEY
from fedcore.data.population import Population
from fedcore.errors import FedcoreError, Refused
from fedcore.identity.authority import provide_local
from fedcore.identity.credentials import site_credentials
from fedcore.identity.names import Address, site_ids
from fedcore.job import SIMULATION_ONLY, Job
from fedcore.launch.cores import share_cores
from fedcore.launch.experiment import check_experiment
from fedcore.launch.party import PartyLine, belongings, training_party
from fedcore.launch.processes import CONTEXT
from fedcore.launch.server import Venue, serve
from fedcore.launch.site import BuiltInSite
from fedcore.net.dialling import Route
from fedcore.net.link import Link
from fedcore.net.listener import allow_open_files
from fedcore.presets import POOLED
from fedcore.programs.plan import make_plan
from fedcore.runs.folder import Listener
from fedcore.sim.devices import Device, Devices
from fedcore.tables import Table
from fedcore.text import flag, summarise
from fedcore.vertical.plan import make_vertical_plan

MOST_PROCESSES = 16


class _Member(NamedTuple):
    site: str
    holding: Holding | Table
    device: Device
    attacks: bool
    offer: Offer


def check_job(job: Job) -> None:
    check_experiment(job, "bench")
    if virtual := [name for name in SIMULATION_ONLY if getattr(job, name)]:
        raise Refused(f"{flag(virtual[0])} needs the virtual clock. Use simulate, or take it out of the job.")
    if attack_of(job).colludes:
        raise Refused(
            f"--attack {job.attack} needs the honest clients' updates, so it runs only in simulate."
        )


def bench(
    population: Population, certs: Path, out: Path | None, workers: int | None, listener: Listener
) -> dict[str, Any]:
    job, sites = population.job, site_ids(population.names)
    plan = make_vertical_plan(job) if job.vertical else make_plan(job, names=sites, command="bench")
    devices, attackers = Devices(job), attack_of(job).attackers(job)
    provide_local(certs, sites, hosts=[])
    for site in sites:
        site_credentials(certs, site)
    count = 1 if job.method == POOLED else min(job.clients, workers or MOST_PROCESSES)
    errors: SimpleQueue[FedcoreError] = CONTEXT.SimpleQueue()
    processes: list[BaseProcess] = []

    def start(first: int, address: Address, folder: Path) -> None:
        group = [
            _Member(
                sites[share],
                population.samples(share).table if job.vertical else population.as_trained(share),
                devices[share],
                share in attackers,
                devices.offer(share),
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
    choices = SiteChoices(attack=job.attack, **job.site_files())

    def take_part(site: str, holding: Holding | Table, device: Device, attacks: bool, offer: Offer) -> None:
        try:
            route = Route(site, certs, address, address.host)
            if isinstance(holding, Table):
                enter = partial(
                    training_party, route, choices, folder, belongings(route, holding, job.key or ROW_KEY)
                )
                PartyLine(route, enter, device.seconds_per_row).take_part()
                return
            BuiltInSite(
                Link(route), choices, lambda *_: holding, folder, device=device, attacks=attacks, offer=offer
            ).take_part()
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
