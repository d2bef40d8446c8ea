"""Running a job as a server."""

import asyncio
import secrets
import socket
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from fedcore.completion import make_job
from fedcore.data.loading import path_in
from fedcore.data.population import SharedSet
from fedcore.defaults import TABLE, sites_bring_their_own
from fedcore.errors import FedcoreError, Refused
from fedcore.identity.authority import provide_local
from fedcore.identity.credentials import server_identity
from fedcore.identity.gate import Gate
from fedcore.identity.names import Address, ip_address, site_ids
from fedcore.job import EXTERNAL
from fedcore.launch.cores import share_cores
from fedcore.launch.outputs import run_folder
from fedcore.messages import Welcome
from fedcore.net.listener import Limits, bind
from fedcore.net.loops import new_loop
from fedcore.net.server import SocketPort
from fedcore.programs.federation import federate
from fedcore.programs.logbook import Logbook, Program
from fedcore.programs.plan import Plan, make_plan
from fedcore.programs.run import Run
from fedcore.runs.claim import JOB, MODEL
from fedcore.runs.folder import EVENTS_FORMAT, Listener
from fedcore.settings import read_job_file
from fedcore.tables import Reading
from fedcore.text import plural
from fedcore.vertical.part import Description
from fedcore.vertical.plan import VerticalPlan, make_vertical_plan
from fedcore.vertical.program import VerticalRun, predict_jointly
from fedcore.vertical.relay import Relay

# Runs beside the server, given its address and its folder. If it raises, the run stops.
Companion = Callable[[Address, Path], Awaitable[None]]


@dataclass(frozen=True, kw_only=True)
class Venue:
    """Where a job runs, as opposed to what it is."""

    address: Address
    certs: Path
    out: Path | None
    allowed: Collection[str] = ()
    limits: Limits = field(default_factory=Limits)


def plan_to_serve(settings: Mapping[str, Any], reading: Reading) -> Plan | VerticalPlan:
    """A set that is to be divided is read once, to count its sites and to know its copies. It is not kept."""
    job = make_job(settings)
    if job.vertical:
        return make_vertical_plan(make_job({**settings, "data": TABLE}))
    if job.model == EXTERNAL or sites_bring_their_own(job.data):
        return make_plan(job)
    try:
        path_in(job.data)
    except Refused as error:
        raise Refused(
            f"{error} If each site has its own data, give only the format, or only --target."
        ) from None
    shared = SharedSet(job, reading)
    job = shared.complete(settings, job.clients)
    return make_plan(job, shared.fingerprint(), site_ids(shared.divide(job).names))


def serve(
    plan: Plan | VerticalPlan, venue: Venue, listener: Listener, companion: Companion | None = None
) -> dict[str, Any]:
    gate = _gate_for(venue)
    with run_folder(plan.job, venue.out, listener) as folder, bind(venue.address) as listening:
        bound = Address(venue.address.host, listening.getsockname()[1])
        run: Logbook | None = None

        async def main() -> dict[str, Any]:
            nonlocal run
            port = SocketPort(gate, venue.limits, folder.path)
            if isinstance(plan, VerticalPlan):
                run = VerticalRun(plan, folder, port, secrets.randbits(62))
                program: Program = run.conduct
            else:
                run = Run(plan, folder, port, secrets.randbits(62), lambda: server_identity(gate.credentials))
                program = partial(federate, run)
            run.log(
                "listening",
                format=EVENTS_FORMAT,
                host=bound.host,
                port=bound.port,
                folder=str(folder.path),
                resumed=run.resumed,
            )
            async with port.listening(listening):
                summary = await _accompanied(program(), companion and companion(bound, folder.path))
                folder.save_summary(summary)
                if isinstance(plan, Plan) and plan.hides_cohorts:  # they have each site's turns
                    folder.drop_checkpoints()
                port.refuse_all("the run has finished")
            return summary

        try:
            with asyncio.Runner(loop_factory=new_loop) as runner:
                return runner.run(main())
        except KeyboardInterrupt:
            if not (run and folder.resumable):
                raise
            raise FedcoreError(
                f"Stopped, with {plural(run.progress.rounds, 'round')} saved in {folder.path}. "
                "To resume, run the same command again."
            ) from None


def _gate_for(venue: Venue) -> Gate:
    share_cores(2)  # with TLS
    address = ip_address(venue.address.host)
    provide_local(venue.certs, hosts=[] if address and address.is_unspecified else [venue.address.host])
    return Gate(venue.certs, venue.allowed)


def serve_predictions(
    run: Path, venue: Venue, listener: Listener, say: Callable[[Address, Sequence[str]], None]
) -> int:
    """Relay one joint prediction for the parties of a finished vertical run. Returns how many rows."""
    about, gate = Description.read(run / MODEL), _gate_for(venue)
    welcome = Welcome(run=about.run, job=make_job(read_job_file(run / JOB)), share=0)

    async def main(listening: socket.socket) -> int:
        port = SocketPort(gate, venue.limits, run)
        relay = Relay(
            port, lambda event, **fields: listener({"event": event, **fields}), welcome, about.parties
        )
        async with port.listening(listening):
            return await predict_jointly(relay, about, secrets.randbits(62))

    with bind(venue.address) as listening, asyncio.Runner(loop_factory=new_loop) as runner:
        say(Address(venue.address.host, listening.getsockname()[1]), about.parties)
        return runner.run(main(listening))


async def _accompanied(main: Awaitable[dict[str, Any]], companion: Awaitable[None] | None) -> dict[str, Any]:
    if companion is None:
        return await main
    work, side = asyncio.ensure_future(main), asyncio.ensure_future(companion)
    try:
        await asyncio.wait([work, side], return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            side.result()
        return await work
    finally:
        work.cancel()
        side.cancel()
        await asyncio.gather(work, side, return_exceptions=True)


def insist_on_learning(summary: dict[str, Any]) -> None:
    """A run in which no update counted has a folder like any other, but it is no success."""
    if summary["updates"] == 0:
        raise FedcoreError("No update could be used, so the model is unchanged. The reasons are above.")
