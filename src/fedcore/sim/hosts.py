"""Every simulated client's data and code, in whichever process is to answer for them."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from fedcore.attacks import attack_of
from fedcore.client.memory import State
from fedcore.client.orders import Member, Order, Outcome
from fedcore.client.worker import Worker
from fedcore.data.population import Population
from fedcore.job import Job
from fedcore.layout import Tensors
from fedcore.messages import Task
from fedcore.pieces import Blame
from fedcore.preparation import Preparation
from fedcore.privacy import promise_of
from fedcore.privacy.budget import Budget
from fedcore.privacy.discretion import Discretion
from fedcore.sim.devices import Devices

CACHE_BYTES = 2**30
MEMBER_BYTES = 8192  # what even an empty one costs


class Request(NamedTuple):
    share: int
    task: Task
    weights: Tensors
    state: State


def discretion_for(job: Job, site: str) -> Discretion | None:
    """Its noise follows from the seed, so every process makes the same one."""
    promise = promise_of(job)
    return Discretion(promise, job, site, Budget(), seed=job.seed, measured=True) if promise else None


class Hosts:
    """Clients' rows are encoded when they are first needed, and the longest unused make room."""

    def __init__(
        self, population: Population, names: Sequence[str], preparation: Preparation, frozen: Tensors
    ) -> None:
        self._population, self._names, self._preparation = population, names, preparation
        self._workers = [
            Worker(population.job, preparation, place) for place in range(len(population.job.models))
        ]
        self.worker = self._workers[0]
        self.load_frozen(frozen)
        self._attackers = attack_of(population.job).attackers(population.job)
        self._devices = Devices(
            population.job.model_copy(update={"trace": None})
        )  # a worker may lack the file
        self._members: OrderedDict[int, Member] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return Hosts, (self._population, self._names, self._preparation, self._frozen)

    def load_frozen(self, frozen: Tensors) -> None:
        self._frozen = frozen
        for worker in self._workers if frozen else ():
            worker.binding.load(frozen)

    def worker_for(self, share: int) -> Worker:
        return self._workers[share % len(self._workers)]

    def member(self, share: int, *, keep: bool = True) -> Member:
        with self._lock:
            if share in self._members:
                self._members.move_to_end(share)
                return self._members[share]
            holding = self._population.as_trained(share)
            discretion = discretion_for(self.worker.job, self._names[share])
            member = self.worker_for(share).enrol(
                self._names[share],
                discretion.divided(holding) if discretion else holding,
                attacks=share in self._attackers,
                shares_rows=self._devices.offer(share).shares_rows,
                discretion=discretion,
            )
            if keep:
                self._members[share] = member
                self._bytes += _size(member)
            while self._bytes > CACHE_BYTES and len(self._members) > 1:
                self._bytes -= _size(self._members.popitem(last=False)[1])
            return member

    def answer(self, requests: Sequence[Request]) -> list[Outcome]:
        orders = [Order(self.member(r.share, keep=r.task.kind != "evaluate"), *r[1:]) for r in requests]
        with Blame("model", self.worker.job.model):
            if len(self._workers) == 1:
                return self.worker.answer(orders)
            return [
                self.worker_for(r.share).answer([order])[0] for r, order in zip(requests, orders, strict=True)
            ]


def _size(member: Member) -> int:
    return MEMBER_BYTES + sum(rows.inputs.nbytes for rows in (member.train, member.validation, member.test))
