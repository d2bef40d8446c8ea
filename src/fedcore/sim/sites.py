"""The sites' end of the virtual port: what each does with a message, and when the server hears back."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property, partial

from fedcore.attacks import attack_of
from fedcore.client.courier import Courier
from fedcore.client.guard import Guard
from fedcore.client.memory import Memory, State
from fedcore.compression.broadcast import Replay
from fedcore.data import Holding
from fedcore.data.population import Population
from fedcore.errors import FedcoreError, Refused
from fedcore.identity.signing import Throwaways
from fedcore.layout import Tensors
from fedcore.messages import Failure, Findings, Frozen, Goodbye, Message, Ready, Reply, Task, Welcome
from fedcore.preparation import Preparation
from fedcore.preparing.findings import Inspector
from fedcore.privacy import Record
from fedcore.programs.port import Connected, Disconnected, Received
from fedcore.runs.folder import RunFolder
from fedcore.selection.candidates import MEGABIT
from fedcore.sim.backlog import Backlog, Work
from fedcore.sim.collusion import Collusion
from fedcore.sim.devices import TIMED, Absences, Devices
from fedcore.sim.hosts import Hosts, Request, discretion_for
from fedcore.sim.locker import Locker, LockerMemory
from fedcore.sim.port import VirtualPort, size_of

MOST_LOST_ROUNDS = 200


class VirtualSites:
    """Only training takes time. Every device is there at the start, and for the final evaluation."""

    def __init__(
        self,
        port: VirtualPort,
        population: Population,
        names: Sequence[str],
        workers: int,
        cluster: str | None,
        folder: RunFolder,
    ) -> None:
        self._port, self._clock, self._population, self._job = port, port.clock, population, population.job
        self._names, self._shares = names, {name: share for share, name in enumerate(names)}
        self._workers, self._cluster, self._folder = workers, cluster, folder
        self._devices = Devices(self._job)
        self._device = cache(self._devices.__getitem__)
        self._backlog: Backlog | None = None
        self._holding: dict[str, Work | Task] = {}
        self._locker, self._frozen_digest = Locker(), ""
        self._memories: dict[str, Memory] = defaultdict(lambda: LockerMemory(self._locker, "state"))
        self._couriers: dict[str, Courier] = {}
        self._guards: dict[str, Guard] = {}
        self._surveyed: dict[int, tuple[Holding, Inspector]] = {}
        self._rows = [0] * len(names)
        self._offline: dict[str, None] = {}
        self._is_over = False
        self._joins = self._tasks_lost = 0
        port.sites = self
        port.arrived.extend(map(Connected, names))

    def close(self) -> None:
        self._locker.close()
        if self._backlog:
            self._backlog.close()

    def refused(self, site: str, reason: str) -> None:
        if not reason.startswith("the run has stopped"):  # then the program raises the cause itself
            raise Refused(f"Site {site}: {reason}.")

    def receive(self, site: str, message: Message, tensors: Tensors, size: int) -> None:
        if isinstance(message, Task) and site not in self._offline:
            self._begin(site, message, tensors, size)
        elif isinstance(message, Frozen) and message.digest != self._frozen_digest:
            self._frozen_digest = message.digest
            self._hosts.load_frozen(tensors)
        elif isinstance(message, Welcome):
            try:
                self._say(site, self._answer_welcome(self._shares[site], message))
            except Refused as error:
                raise Refused(f"Site {site}: {error}") from None

    def _say(
        self, site: str, message: Message, tensors: Tensors | None = None, size: int | None = None
    ) -> None:
        self._port.bytes_up += size or size_of(message, tensors or {})
        self._port.arrived.append(Received(site, message, tensors or {}))

    def _answer_welcome(self, share: int, welcome: Welcome) -> Findings | Ready:
        guard = self._guard(self._names[share], welcome.run)
        if welcome.question:
            if share not in self._surveyed:
                holding = guard.divided(self._population.as_trained(share))
                self._surveyed[share] = holding, Inspector(holding, self._job)
            holding, inspector = self._surveyed[share]
            return guard.findings(welcome, holding, lambda: inspector)
        assert welcome.preparation
        self._surveyed.pop(share, None)
        if not self._backlog:
            self._open(welcome.preparation)
        self._joins += 1
        if self._joins == len(self._names):
            self._start_absences()
        known = self._population.training_rows(share)
        examples = self._rows[share] = len(self._hosts.member(share).train) if known is None else known
        if guard.discretion and isinstance(guard.discretion.promise, Record):
            guard.divided(self._population.as_trained(share))  # which settles the count that it gives
        told = {
            "examples": guard.claimed(examples),
            "spent": guard.is_spent,
            "certificate": guard.certificate,
        }
        return self._ready.model_copy(update=told | vars(self._devices.offer(share)))

    @cached_property
    def identities(self) -> Throwaways:
        return Throwaways()

    def _guard(self, site: str, run: str) -> Guard:
        job = self._job
        guard = self._guards.get(site) or Guard(
            job, run, cache(lambda: self.identities(site)), discretion_for(job, site)
        )
        if guard.is_private or job.ledger:
            self._guards[site] = guard
        return guard

    def _open(self, preparation: Preparation) -> None:
        self._hosts = Hosts(self._population, self._names, preparation, {})
        self._backlog = Backlog(self._hosts, self._workers, self._cluster)
        binding = self._hosts.worker.binding
        self._ready = Ready(entries=binding.layout.entries, frozen_digest=binding.frozen_digest(), examples=0)
        self._transfer = self._hosts.worker.transfer()
        self._replay = Replay(self._transfer)
        colludes = attack_of(self._job).colludes
        self._collusion = Collusion(self._job, binding.layout, self._backlog) if colludes else None

    def _begin(self, site: str, task: Task, weights: Tensors, size: int) -> None:
        assert self._backlog
        self._abandon(site)
        if task.kind == "finish":
            return self._say(site, Goodbye())
        weights = (courier := self._courier(site, task)).unpack(task, weights)
        if response := courier.intercepted(task, weights):
            return self._upload(site, task, *response)
        if task.kind == "evaluate":
            self._end_absences()
        share, seconds, training, rows = self._shares[site], 0.0, 0.0, 0
        if task.kind in TIMED:
            device, rows = self._device(share), self._rows[share]
            task, training, fraction = device.attempt(task, site, rows, self._job)
            seconds = size / MEGABIT / device.down + training
            if fraction is not None:
                self._holding[site] = task
                return self._clock.at(self._clock.now + fraction * seconds, self._drop_out, site, task)
        work = self._holding[site] = Work(
            Request(share, task, weights, {}),
            rows,
            self._clock.now + seconds,
            partial(self._recall, site, task),
        )
        self._backlog.add(work)
        if self._collusion and task.kind == "train":
            self._collusion.observe(work)
        self._clock.at(work.due, self._computed, site, work, training)

    def _start_absences(self) -> None:
        for share, site in enumerate(self._names if self._devices.are_ever_absent else ()):
            self._plan_absence(site, self._devices.absences(share))

    def _end_absences(self) -> None:
        self._is_over = True
        for site in list(self._offline):
            self._return(site, iter(()))

    def _courier(self, site: str, task: Task) -> Courier:
        """It is kept only if it may have something to remember, so that an idle client costs nothing."""
        if not (courier := self._couriers.get(site)):
            hosts, share = self._hosts, self._shares[site]
            courier = Courier(
                site,
                self._transfer,
                LockerMemory(self._locker, "unsent"),
                lambda: hosts.worker.class_counts(hosts.member(share)),
                self._replay,
                self._guards.get(site),
            )
            if not self._transfer.is_plain or task.threshold == math.inf:
                self._couriers[site] = courier
        return courier

    def _recall(self, site: str, task: Task) -> State:
        return self._memories[site].recall(task) if site in self._memories else {}

    def _abandon(self, site: str) -> None:
        if isinstance(work := self._holding.pop(site, None), Work):
            work.wanted = False

    def _drop_out(self, site: str, task: Task) -> None:
        if self._holding.get(site) is task:
            del self._holding[site]
            self._say(site, Failure(task=task.id, reason="", dropped_out=True))

    def _computed(self, site: str, work: Work, training: float) -> None:
        if self._holding.get(site) is not work:
            return
        assert self._backlog
        outcome, task = self._backlog.outcome(work), work.request.task
        if task.kind != "train":
            reply, tensors, _, own = outcome
            if own:
                worker = self._hosts.worker_for(work.request.share)
                self._folder.save_site_model(site, own, worker.spec, worker.preparation)
        else:
            reply, tensors, state, _ = self._collusion.sent(work, outcome) if self._collusion else outcome
            reply = reply.model_copy(update={"seconds": training})
            if state:
                self._memories[site].file(task, state)
        self._upload(site, task, *self._courier(site, task).pack(task, reply, tensors, work.request.weights))

    def _upload(self, site: str, task: Task, reply: Reply | Failure, tensors: Tensors) -> None:
        self._holding[site], size = task, size_of(reply, tensors)
        seconds = 0.0 if self._is_over else size / MEGABIT / self._device(self._shares[site]).up
        if seconds:
            self._clock.at(self._clock.now + seconds, self._uploaded, site, task, reply, tensors, size)
        else:
            self._uploaded(site, task, reply, tensors, size)

    def _uploaded(self, site: str, task: Task, reply: Reply | Failure, tensors: Tensors, size: int) -> None:
        if self._holding.get(site) is task:
            del self._holding[site]
            self._tasks_lost = 0
            self._say(site, reply, tensors, size)

    def _plan_absence(self, site: str, absences: Absences) -> None:
        if absence := next(absences, None):
            self._clock.at(absence[0], self._leave, site, absence[1], absences)

    def _leave(self, site: str, until: float, absences: Absences) -> None:
        if self._is_over:
            return
        self._tasks_lost += site in self._holding
        if self._tasks_lost > MOST_LOST_ROUNDS * self._job.per_round:
            raise FedcoreError(
                f"{self._tasks_lost:,} tasks in a row were lost to devices going offline. "
                "Keep them online for longer (--availability), or make them faster (--speeds)."
            )
        self._abandon(site)
        self._offline[site] = None
        self._say(site, Goodbye())
        self._port.arrived.append(Disconnected(site, "it went offline"))
        if until < math.inf:
            self._clock.at(until, self._return, site, absences)

    def _return(self, site: str, absences: Absences) -> None:
        if site in self._offline:
            del self._offline[site]
            self._port.arrived.append(Connected(site))
            self._plan_absence(site, absences)
