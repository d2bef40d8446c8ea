"""What every site does, whoever runs its training loop."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from fedcore.client.choices import Offer
from fedcore.client.courier import Courier
from fedcore.client.memory import SiteMemory
from fedcore.client.redaction import for_the_server
from fedcore.compression.transfer import Transfer
from fedcore.errors import BadUpdate, FedcoreError
from fedcore.layout import Tensors
from fedcore.messages import Failure, Findings, Frozen, Ready, Reply, Task, Welcome
from fedcore.models import Binding
from fedcore.net.link import Link, Readiness
from fedcore.runs.claim import RUNS

logger = logging.getLogger(__name__)


def site_folder(out: Path | None, site: str, welcome: Welcome) -> Path:
    """Each run has its own, so that no run's files replace another's."""
    return (out or RUNS) / f"site-{site}-{welcome.run[-8:]}"


def courier_for(
    site: str, folder: Path, transfer: Transfer, counts: Callable[[], Tensor] | None = None
) -> Courier:
    return Courier(site, transfer, SiteMemory(folder, "unsent"), counts)


class Prepared(NamedTuple):
    binding: Binding
    examples: int
    courier: Courier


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
            (binding, examples, courier), prepared_for = prepared, message
            ready = Ready(
                entries=binding.layout.entries,
                frozen_digest=binding.frozen_digest(),
                examples=examples,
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
            link.answer(Reply(task=message.id), binding.dump_whole())
        elif isinstance(message, Task) and message.kind == "fetch":
            link.answer(*courier.fetch(message))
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
            yield message, tensors
            if message.kind == "finish":
                return
        del tensors  # or two copies of the model would be here during the next download


def report_failure(link: Link, task: Task, error: BaseException) -> None:
    link.answer(Failure(task=task.id, reason=for_the_server(error)), {})


def leave(link: Link, error: BaseException | None) -> None:
    """Ctrl-C is leaving by choice. An error is not, and the server still counts on the site."""
    link.close(for_the_server(error) if isinstance(error, Exception) else None)
