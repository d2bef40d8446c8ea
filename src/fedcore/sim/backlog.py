"""Clients' tasks, computed as late as possible so that many can be computed together.

Which tasks form a group follows from the schedule alone, and a group runs on one thread. So no result
depends on the number of workers, or on where they are.
"""

import heapq
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import torch

from fedcore.client.memory import State
from fedcore.client.orders import Outcome
from fedcore.sim.hosts import Hosts, Request
from fedcore.sim.pools import Cluster, Pool, Processes
from fedcore.wire.frames import total_bytes

AHEAD_BYTES = 2**28  # of results that are computed before they are due
MOST_AHEAD = 1024
STACK_BYTES = 2**23  # of weights in one stack: beyond a cache's size, more gains nothing
MOST_STACKED = 50
EVALUATIONS_TOGETHER = 64
SECONDS_BEFORE_PROCESSES = 1.0  # a shorter run would be over before they have started


@dataclass(eq=False)
class Work:
    request: Request
    rows: int
    due: float
    recall: Callable[[], State]  # the request's state, which stays in its locker until it is needed
    outcome: Outcome | None = None
    collect: Callable[[], None] | None = None  # set while its group is being computed
    wanted: bool = True


class Backlog:
    def __init__(self, hosts: Hosts, workers: int, cluster: str | None) -> None:
        self._hosts, self._workers = hosts, workers
        self._waiting: list[tuple[float, int, Work]] = []
        self._numbers = itertools.count()
        self._model_bytes = max(
            total_bytes(hosts.worker.binding.layout.moving),
            sum(p.nbytes for p in hosts.worker.model.parameters()) * hosts.worker.is_personal,
        )
        self._threads = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(1,))
        self._pool: Pool | None = None
        self._cluster = cluster
        self._seconds_here = 0.0

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        if self._pool:
            self._pool.close()

    def add(self, work: Work) -> None:
        heapq.heappush(self._waiting, (work.due, next(self._numbers), work))

    def outcome(self, work: Work) -> Outcome:
        while work.outcome is None:
            if work.collect:
                work.collect()
            else:
                self._start_next()
        return work.outcome

    def _start_next(self) -> None:
        if self._cluster and not self._pool:  # only now do the hosts have the frozen weights
            self._pool = Cluster(self._hosts, self._cluster)
        count = max(2, min(MOST_AHEAD, AHEAD_BYTES // self._model_bytes))
        soonest = [heapq.heappop(self._waiting)[2] for _ in range(min(count, len(self._waiting)))]
        groups = sorted(self._groups([w for w in soonest if w.wanted]), key=lambda g: min(w.due for w in g))
        for group in groups:
            wait = self._start(
                [w.request._replace(state=w.recall()) for w in group], is_alone=len(groups) == 1
            )
            for work in group:
                work.collect = partial(_collect, group, wait)

    def _groups(self, works: Sequence[Work]) -> Iterator[list[Work]]:
        worker = self._hosts.worker
        for kind in sorted({work.request.task.kind for work in works} - {"train"}):
            most = 1 if kind in ("explain", "alone") else EVALUATIONS_TOGETHER
            yield from _in_groups([work for work in works if work.request.task.kind == kind], most)
        training = [work for work in works if work.request.task.kind == "train"]
        if not worker.stacks:
            yield from _in_groups(training, 1)
            return
        by_recipe: dict[object, list[Work]] = {}
        for work in sorted(training, key=lambda work: -work.rows):
            by_recipe.setdefault(worker.recipe(work.request.task, work.rows), []).append(work)
        for alike in by_recipe.values():
            yield from _in_groups(alike, max(1, min(MOST_STACKED, STACK_BYTES // self._model_bytes)))

    def _start(self, requests: list[Request], *, is_alone: bool) -> Callable[[], list[Outcome]]:
        """Returns a function that waits for the outcomes."""
        is_stacked = self._hosts.worker.stacks and requests[0].task.kind == "train"
        if isinstance(self._pool, Cluster) or (not is_stacked and self._processes_are_ready()):
            assert self._pool
            return partial(self._pool.result, self._pool.submit(Hosts.answer, requests))
        if is_stacked and self._workers > 1 and not is_alone:  # its large products leave the interpreter free
            return self._threads.submit(self._hosts.answer, requests).result
        return partial(self._hosts.answer if is_stacked else self._answer_here, requests)

    def _answer_here(self, requests: list[Request]) -> list[Outcome]:
        if self._processes_are_ready():  # they have started since this was put off
            return self._start(requests, is_alone=True)()
        began = time.monotonic()
        outcomes = self._hosts.answer(requests)
        self._seconds_here += time.monotonic() - began
        is_worth_it = self._workers > 1 and self._seconds_here > SECONDS_BEFORE_PROCESSES
        if is_worth_it and not self._pool and self._hosts.worker.device.type == "cpu":
            self._pool = Processes(self._hosts, self._workers)
        return outcomes

    def _processes_are_ready(self) -> bool:
        return isinstance(self._pool, Processes) and self._pool.is_ready


def _collect(group: list[Work], wait: Callable[[], list[Outcome]]) -> None:
    for work, outcome in zip(group, wait(), strict=True):
        work.outcome, work.collect = outcome, None


def _in_groups(works: list[Work], most: int) -> Iterator[list[Work]]:
    """As few as possible, and of even size."""
    count = math.ceil(len(works) / most)
    return (works[len(works) * place // count : len(works) * (place + 1) // count] for place in range(count))
