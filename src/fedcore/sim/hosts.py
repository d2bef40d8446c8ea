"""Every simulated client's data and code, in whichever process is to answer for them."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from fedcore.attacks import attack_of
from fedcore.client.memory import State
from fedcore.client.worker import Member, Order, Outcome, Worker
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

    def __init__(self, population: Population, names: Sequence[str], preparation: Preparation) -> None:
        self._made_of = self._population, self._names, _ = population, names, preparation
        self.worker = Worker(population.job, preparation)
        self._attackers = attack_of(population.job).attackers(population.job)
        self._devices = Devices(
            population.job.model_copy(update={"trace": None})
        )  # a worker may lack the file
        self._members: OrderedDict[int, Member] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return Hosts, self._made_of

    def member(self, share: int, *, keep: bool = True) -> Member:
        with self._lock:
            if share in self._members:
                self._members.move_to_end(share)
                return self._members[share]
            holding = self._population.as_trained(share)
            discretion = discretion_for(self.worker.job, self._names[share])
            member = self.worker.enrol(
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
            return self.worker.answer(orders)


def _size(member: Member) -> int:
    return MEMBER_BYTES + sum(rows.inputs.nbytes for rows in (member.train, member.validation, member.test))
