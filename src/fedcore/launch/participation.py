"""What every site does, whoever runs its training loop."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from fedcore.client.choices import Offer
from fedcore.client.courier import Courier
from fedcore.client.floor import Floor
from fedcore.client.guard import Guard
from fedcore.client.memory import SiteMemory
from fedcore.client.redaction import for_the_server
from fedcore.compression.transfer import Transfer
from fedcore.errors import BadData, BadUpdate, FedcoreError, ProtocolError
from fedcore.identity.credentials import site_identity
from fedcore.layout import Tensors
from fedcore.ledger.entries import WITNESS
from fedcore.messages import Failure, Findings, Frozen, Ready, Reply, Task, Welcome
from fedcore.models import Binding
from fedcore.net.dialling import Route
from fedcore.net.link import Link, Readiness
from fedcore.privacy import Record, promise_of
from fedcore.privacy.budget import Budget, SiteBudget, Terms
from fedcore.privacy.discretion import Discretion
from fedcore.runs.claim import RUNS

logger = logging.getLogger(__name__)

ACCOUNTED = {
    "dp",
    "data",
    "public",
    "model",
    "method",
    "clients",
    "per_round",
    "rounds",
    "epochs",
    "batch_size",
}


def site_folder(out: Path | None, site: str, welcome: Welcome) -> Path:
    """Each run has its own, so that no run's files replace another's."""
    return (out or RUNS) / f"site-{site}-{welcome.run[-8:]}"


def courier_for(
    site: str,
    folder: Path,
    transfer: Transfer,
    counts: Callable[[], Tensor] | None = None,
    guard: Guard | None = None,
) -> Courier:
    return Courier(site, transfer, SiteMemory(folder, "unsent"), counts, guard=guard)


def guard_for(
    route: Route, out: Path | None, welcome: Welcome, floor: Floor, rows: int = 0, *, measured: bool = False
) -> Guard:
    """Raises Refused if the job offers less than the floor."""
    job, discretion = welcome.job, None
    floor.check(job)
    if promise := promise_of(job):
        budget = Budget()
        if promise.is_kept_by_sites:
            digest = hashlib.sha256(job.model_dump_json(include=ACCOUNTED).encode()).hexdigest()[:8]
            terms = Terms(promise.epsilon, promise.stated_delta, digest, rows * isinstance(promise, Record))
            budget = SiteBudget(
                (out or RUNS) / f"site-{route.site}-budget.json", welcome.run, terms, floor.epsilon
            )
            if welcome.again and budget.is_new:
                raise BadData(
                    f"This site has been in this run before, but {budget.path} does not say what it spent. "
                    "Join from the same folder and with the same --out as then.",
                    "it has lost the record of its privacy budget",
                )
            budget.open()
        discretion = Discretion(promise, job, route.site, budget, seed=None, measured=measured)
    identity = cache(lambda: site_identity(route.credentials()))
    return Guard(job, welcome.run, identity, discretion, site_folder(out, route.site, welcome) / WITNESS)


class Prepared(NamedTuple):
    binding: Binding
    examples: int
    courier: Courier
    guard: Guard


def tasks(
    link: Link, prepare: Callable[[Welcome], Prepared | Findings], offer: Offer
) -> Iterator[tuple[Task, Tensors]]:
    """Yield the training and evaluation tasks, and last the one with the final weights.

    `prepare` answers a welcome's question, or else makes the site ready.
    """
    binding, worked = None, False
    prepared_for: Welcome | None = None
    while True:
        message, tensors = link.receive()
        if isinstance(message, Welcome):
            if prepared_for and prepared_for.asks_the_same_as(message):
                continue  # a reconnection while we prepared
            if worked and prepared_for and prepared_for.run != message.run:
                raise FedcoreError(
                    f"The server at {link.route.address} has started another run since this site joined. "
                    "Join again to take part in that one."
                )
            if isinstance(prepared := prepare(message), Findings):
                link.tell(message, prepared)
                continue
            (binding, examples, courier, guard), prepared_for = prepared, message
            ready = Ready(
                entries=binding.layout.entries,
                frozen_digest=binding.frozen_digest(),
                examples=guard.claimed(examples),
                spent=guard.is_spent,
                certificate=guard.certificate,
                resources=dict(offer.resources),
                shares_rows=offer.shares_rows,
            )
            link.ready(Readiness(message, ready, binding.layout, binding.changes))
            logger.info("Joined %s as site %s, with %s rows.", link.route.address, link.route.site, examples)
            continue
        assert binding, "the link passes nothing on before the site is ready"
        if isinstance(message, Frozen):
            binding.load(tensors)
        elif isinstance(message, Task) and message.kind == "upload":
            if worked:  # they may be a personal model, or lack their noise
                raise ProtocolError(
                    "The server asked for this site's trained weights, which privacy forbids."
                )
            link.answer(Reply(task=message.id), binding.dump_whole())
        elif isinstance(message, Task):
            try:
                worked, tensors = True, courier.unpack(message, tensors)
            except BadUpdate as error:
                if message.kind == "finish":
                    raise FedcoreError(
                        f"The final model cannot be read: {error}. Copy the server's."
                    ) from None
                # The server answers any failure with the whole model.
                link.answer(Failure(task=message.id, reason=f"a download that it cannot use: {error}"), {})
                continue
            if response := courier.intercepted(message, tensors):
                link.answer(*response)
                continue
            yield message, tensors
            if message.kind == "finish":
                return
        del tensors  # or two copies of the model would be here during the next download


def report_failure(link: Link, task: Task, error: BaseException) -> None:
    link.answer(Failure(task=task.id, reason=for_the_server(error)), {})


def leave(link: Link, error: BaseException | None) -> None:
    """Ctrl-C is leaving by choice. An error is not, and the server still counts on the site."""
    link.close(for_the_server(error) if isinstance(error, Exception) else None)
