"""Taking part with the built-in training loop."""

import importlib
import logging
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fedcore.client.choices import Offer, SiteChoices
from fedcore.client.floor import Floor
from fedcore.client.guard import Guard
from fedcore.client.memory import SiteMemory
from fedcore.client.orders import Order
from fedcore.client.worker import Worker
from fedcore.data import Holding
from fedcore.errors import FedcoreError, ProtocolError, Refused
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
from fedcore.layout import Tensors
from fedcore.messages import Failure, Findings, Task, Welcome
from fedcore.net.link import Link
from fedcore.preparing.findings import Inspector
from fedcore.results import SCORE_NAMES
from fedcore.runs.claim import MODEL
from fedcore.runs.model_file import write_model
from fedcore.sim.devices import TIMED, Device
from fedcore.text import summarise
from fedcore.training.objectives import SCORES

logger = logging.getLogger(__name__)

SHOWN = ("loss", *SCORES)
COMPARED = {"global": "the global model", "alone": "a model trained alone"}
FAILURES_IN_A_ROW = 3  # one may be bad luck, such as a full GPU


class BuiltInSite:
    def __init__(
        self,
        link: Link,
        choices: SiteChoices,
        hold: Callable[[Job, Welcome], Holding],
        out: Path | None,
        *,
        on_ready: Callable[[Welcome], None] = lambda _: None,
        device: Device | None = None,
        attacks: bool = False,
        offer: Offer | None = None,
        floor: Floor | None = None,
    ) -> None:
        """In an experiment, the site is at least as slow as `device`, may be an attacker, and gives exact
        test scores."""
        self._link, self._choices, self._hold, self._out = link, choices, hold, out
        self._on_ready, self._device, self._attacks = on_ready, device or Device(0), attacks
        self._held: tuple[object, Holding, Guard] | None = None
        self._floor, self._is_measured = floor or Floor(), device is not None
        self._offer = offer or Offer()
        self._failures = 0

    def take_part(self) -> None:
        try:
            for task, weights in tasks(self._link, self._prepare, self._offer):
                self._work(task, weights)
                del weights
        except BaseException as error:
            leave(self._link, error)
            raise
        leave(self._link, None)

    def save_model(self) -> Path:
        path = site_folder(self._out, self._link.route.site, self._welcome) / MODEL
        worker = self._worker
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_model(path, worker.state_dict(), worker.spec, worker.preparation)
        except OSError as error:
            advice = "" if worker.is_personal else " The server has the same file."
            raise FedcoreError(f"Cannot write {path}: {error.strerror}.{advice}") from None
        return path

    def _prepare(self, welcome: Welcome) -> Prepared | Findings:
        if welcome.job.model == EXTERNAL:
            raise Refused(
                "The server runs --model external: each site brings its own training loop. "
                "Join from Python, with fedcore.join(model, ...)."
            )
        site, job = self._link.route.site, self._choices.applied_to(welcome.job)
        if not self._held or self._held[0] != (job, welcome.share, welcome.run):
            # A server could otherwise test a guess at the whole table, by whether the site takes a share.
            told = welcome.model_copy(update={"fingerprint": None}) if self._floor.epsilon else welcome
            holding, route = self._hold(job, told), self._link.route
            guard = guard_for(
                route, self._out, welcome, self._floor, len(holding.samples), measured=self._is_measured
            )
            self._held = (job, welcome.share, welcome.run), guard.divided(holding), guard
        _, holding, guard = self._held
        if welcome.question:
            return guard.findings(welcome, holding, partial(Inspector, holding, job))
        if not welcome.preparation:
            raise ProtocolError("The server did not say how to prepare the data.")
        self._on_ready(welcome)
        if job.explain:  # now, since within a task it would pass for a hang
            importlib.import_module("fedcore.explain.warm_up")
        self._memory = SiteMemory(folder := site_folder(self._out, site, welcome))
        self._welcome, self._worker = (
            welcome,
            Worker(job, welcome.preparation, self._choices.place_in(welcome.job, welcome.share)),
        )
        self._member = self._worker.enrol(
            site,
            holding,
            attacks=self._attacks,
            shares_rows=self._offer.shares_rows,
            discretion=guard.discretion,
        )
        counts = partial(self._worker.class_counts, self._member)
        self._courier = courier_for(site, folder, self._worker.transfer(), counts, guard)
        return Prepared(self._worker.binding, len(self._member.train), self._courier, guard)

    def _show_own_score(self) -> None:
        name, score = self._worker.own_score(self._member)
        if score is not None:
            stays = " This figure stays at the site." * self._courier.is_private
            logger.info("Test %s here: %.3f.%s", SCORE_NAMES[name], score, stays)

    def _work(self, task: Task, weights: Tensors) -> None:
        link, job, began = self._link, self._welcome.job, time.monotonic()
        state, seconds = self._memory.recall(task), 0.0
        if task.kind == "finish":
            self._worker.personalise(Order(self._member, task, weights, state))
            is_news = self._courier.is_private or self._worker.is_personal or job.baseline
            return self._show_own_score() if is_news and not self._is_measured else None
        if task.kind in TIMED:
            task, seconds, fraction = self._device.attempt(
                task, link.route.site, len(self._member.train), job
            )
            if fraction is not None:
                link.wait_for_mail(fraction * seconds)
                return link.answer(Failure(task=task.id, reason="", dropped_out=True), {})
        stop_at = math.inf if task.seconds is None else began + task.seconds
        try:
            ((reply, tensors, state, own),) = self._worker.answer(
                [Order(self._member, task, weights, state)],
                lambda: link.has_mail() or time.monotonic() >= stop_at,
            )
            if task.kind == "train":
                self._memory.file(task, state)
            elif own:
                self.save_model()  # no other machine has this model
        except Exception as error:
            report_failure(link, task, error)
            self._failures += 1
            problem = f"Site {link.route.site}'s task failed with {summarise(error)}"
            if self._failures >= FAILURES_IN_A_ROW:
                raise FedcoreError(f"Site {link.route.site}'s last {self._failures} tasks failed.") from error
            logger.warning("%s", problem)
            return
        self._failures = 0
        link.wait_for_mail(began + seconds - time.monotonic())
        if task.kind == "train":
            scores = "".join(
                f"  {name} {value:.3f}"
                for name, value in reply.metrics.items()
                if name in SHOWN and math.isfinite(value)
            )
            logger.info("round %d/%d%s", task.round, job.rounds, scores)
        if task.kind in COMPARED and "score" in reply.metrics:
            logger.info("Test score here of %s: %.3f.", COMPARED[task.kind], reply.metrics["score"])
        if not link.has_mail():  # otherwise training was cut short
            reply = reply.model_copy(update={"seconds": time.monotonic() - began})
            link.answer(*self._courier.pack(task, reply, tensors, weights))
