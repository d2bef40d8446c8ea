"""`fedcore.join`: taking part with a training loop of one's own."""

import operator
import os
import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self, SupportsFloat

from torch import Tensor, nn

from fedcore.client.choices import Offer, SiteChoices, declared
from fedcore.client.floor import Floor
from fedcore.client.memory import SiteMemory
from fedcore.compression.transfer import Transfer, pieces_of
from fedcore.errors import FedcoreError, Refused
from fedcore.job import EXTERNAL, Job
from fedcore.launch.participation import (
    Prepared,
    courier_for,
    guard_for,
    leave,
    report_failure,
    site_folder,
    tasks,
)
from fedcore.layout import allocate_all
from fedcore.messages import MAX_METRIC_NAME, MAX_METRICS, MOST_WORK, Reply, Task, Welcome
from fedcore.models import Binding
from fedcore.net.dialling import Route
from fedcore.net.link import Link
from fedcore.training.recipe import learning_rate


class TrainingTask:
    """One turn of local training. The global weights are in the model when you get it."""

    def __init__(self, task: Task, job: Job, examples: int, state: dict[str, Any]) -> None:
        self.job = job  # the server's settings, such as job.batch_size, should the loop want them
        self.round = task.round
        self.version = task.version
        self.rate = task.rate  # the server's factor on the learning rate
        self.lr = learning_rate(job, task.round, task.rate)
        self.epochs = job.epochs * task.work
        self.seconds = task.seconds  # if the server sets a limit: how long to train at most
        self.work = 1.0  # what the loop did, as a multiple of job.epochs
        self.examples = examples
        # Yours to fill, such as with an optimiser's state. It stays at this site, survives a restart,
        # and always comes back as it was after the last update that counted.
        self.state = state
        self.metrics: dict[str, float] = {}

    def report(
        self, *, examples: int | None = None, epochs: float | None = None, **metrics: SupportsFloat
    ) -> None:
        """Send numbers with the update. `loss` and `accuracy` (from 0 to 1) are shown at the server."""
        if examples is not None:
            self.examples = _whole_number(examples)
        if epochs is not None:
            self.work = min(max(0.0, epochs / self.job.epochs), MOST_WORK)
        for name, value in metrics.items():
            try:
                self.metrics[name] = float(value.detach() if isinstance(value, Tensor) else value)
            except (TypeError, ValueError, RuntimeError):
                raise FedcoreError(f"report() takes single numbers, and '{name}' is not one.") from None
        if len(self.metrics) > MAX_METRICS or any(len(name) > MAX_METRIC_NAME for name in metrics):
            raise FedcoreError(
                f"report() takes {MAX_METRICS} metrics, with names of {MAX_METRIC_NAME} letters."
            )


class Rounds:
    """The tasks of one run. After the last, the model holds the final weights."""

    def __init__(
        self,
        binding: Binding,
        examples: int,
        route: Route,
        out: Path | None,
        give_up: float | None,
        offer: Offer,
        choices: SiteChoices,
        floor: Floor,
    ) -> None:
        self._choices, self._floor = choices, floor
        self._binding, self._examples, self._out = binding, examples, out
        self._route, self._give_up, self._offer = route, give_up, offer
        self._link: Link | None = None
        self._in_hand: Task | None = None

    def __enter__(self) -> Self:
        self._link = Link(self._route, self._give_up)
        self._tasks = self._train(self._link)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        assert self._link
        if self._in_hand and isinstance(error, Exception):
            report_failure(self._link, self._in_hand, error)
        leave(self._link, error)
        self._link = None

    def __iter__(self) -> Iterator[TrainingTask]:
        if self._link is None:
            raise FedcoreError(
                "Use it as `with fedcore.join(...) as rounds:`, and loop over `rounds` inside."
            )
        return self._tasks

    def _prepare(self, welcome: Welcome) -> Prepared:
        if welcome.job.model != EXTERNAL:
            raise Refused(
                f"The server trains its own --model {welcome.job.model!r}. Start it with --model external, "
                "or take part with the command `fedcore join`."
            )
        job = self._job = self._choices.applied_to(welcome.job)
        self._memory = SiteMemory(folder := site_folder(self._out, self._route.site, welcome))
        self._private = SiteMemory(folder, "private")
        transfer = Transfer(job, *pieces_of(job), self._binding.layout, classes=0)
        guard = guard_for(self._route, self._out, welcome, self._floor)
        self._courier = courier_for(self._route.site, folder, transfer, guard=guard)
        return Prepared(self._binding, self._examples, self._courier, guard)

    def _train(self, link: Link) -> Iterator[TrainingTask]:
        for task, weights in tasks(link, self._prepare, self._offer):
            self._binding.load_hidden(self._private.recall(task))
            if task.kind == "finish":
                self._binding.load(weights)
                return
            self._in_hand = task
            if task.kind != "train":
                raise FedcoreError(
                    f"The server asked for a task of kind {task.kind}, which this loop cannot do."
                )
            self._binding.load(weights)
            turn = TrainingTask(task, self._job, self._examples, self._memory.recall(task))
            began = time.monotonic()
            yield turn
            layout = self._binding.layout
            trained = self._binding.dump(
                into=allocate_all(layout.moving) if self._courier.needs_start(task) else weights
            )
            self._memory.file(task, turn.state)
            self._private.file(task, self._binding.hidden_state())
            seconds = time.monotonic() - began
            reply = Reply(
                task=task.id, examples=turn.examples, metrics=turn.metrics, seconds=seconds, work=turn.work
            )
            link.answer(*self._courier.pack(task, reply, trained, weights))
            self._in_hand = None
            del weights, trained


def join(
    model: nn.Module,
    *,
    examples: int,
    id: int | str | None = None,
    server: str | None = None,
    certs: str | os.PathLike[str] = "certs",
    server_name: str | None = None,
    out: str | os.PathLike[str] | None = None,
    give_up: float | None = None,
    private: str | Collection[str] = (),
    resources: Mapping[str, float] | None = None,
    codec: str | None = None,
    split: str | None = None,
    require_secure_aggregation: bool | int = False,
    max_epsilon: float | None = None,
    max_delta: float | None = None,
) -> Rounds:
    """Join a server started with `fedcore serve --model external`.

        with fedcore.join(model, id=3, examples=len(dataset)) as rounds:
            for task in rounds:
                task.report(loss=train_one_epoch(model, loader))

    Each pass of the loop starts with the global weights in `model`, and sends the model when it ends.

    Args:
        examples: This site's number of training rows: its weight in the mean.
        id: This site's number or name. Not needed if `certs` is the site's own file.
        server: HOST:PORT. By default the address in the site's file, or else 127.0.0.1:8443.
        certs: The site's file, or the folder that holds it.
        server_name: The name on the server's certificate, if it is not the host in `server`.
        out: Where `task.state` is kept. By default under runs/.
        give_up: Raise FedcoreError after this many seconds without a server. By default, keep trying.
        private: Names of modules or entries that stay at this site, such as "head". They survive a restart.
        resources: For selectors: any of speed, bandwidth, memory, battery and cost.
        codec, split: If the job names a file for one of these, this site's own copy, as FILE.py:name.
        require_secure_aggregation: Refuse a job without it. A number is the fewest sites in a sum.
        max_epsilon, max_delta: Refuse a job that would spend more, with this site's earlier runs.
    """
    if not isinstance(model, nn.Module):
        raise Refused(f"join() takes a torch.nn.Module, not {type(model).__name__}.")
    binding, examples = (
        Binding(model, hidden=[private] if isinstance(private, str) else private),
        _whole_number(examples),
    )
    route = Route.find(id, Path(certs), server, server_name)
    return Rounds(
        binding,
        examples,
        route,
        None if out is None else Path(out),
        give_up,
        Offer(resources=declared(resources)),
        SiteChoices(codec=codec, split=split),
        Floor.of(require_secure_aggregation, max_epsilon, max_delta),
    )


def _whole_number(examples: int) -> int:
    """Whether the count is credible is for the server to judge, since only it sees the others."""
    try:
        return max(-(2**63), min(operator.index(examples), 2**63 - 1))
    except TypeError:
        raise Refused(
            f"examples must be a whole number, such as len(dataset), not {examples!r:.40}."
        ) from None
