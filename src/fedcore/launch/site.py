"""Taking part with the built-in training loop."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from fedcore.client.worker import SiteChoices, Worker
from fedcore.errors import FedcoreError
from fedcore.launch.participation import leave, report_failure, site_folder, tasks
from fedcore.layout import Tensors
from fedcore.messages import Task, Welcome
from fedcore.models import Binding
from fedcore.net.link import Link
from fedcore.runs.claim import MODEL
from fedcore.runs.model_file import write_model
from fedcore.text import summarise

logger = logging.getLogger(__name__)

FAILURES_IN_A_ROW = 3  # one may be bad luck, such as a full GPU

# torch has one random generator for the process, so the sites that share one take turns.
_computing = threading.Lock()


class BuiltInSite:
    def __init__(
        self,
        link: Link,
        choices: SiteChoices,
        *,
        on_welcome: Callable[[Welcome], None] = lambda _: None,
        seconds_per_row: float = 0.0,
    ) -> None:
        """With `seconds_per_row`, the site acts as a device that is at least this slow."""
        self._link, self._choices = link, choices
        self._on_welcome, self._seconds_per_row = on_welcome, seconds_per_row
        self._failures = 0

    def take_part(self) -> None:
        try:
            for task, weights in tasks(self._link, self._prepare):
                self._work(task, weights)
                del weights
        except BaseException as error:
            leave(self._link, error)
            raise
        leave(self._link, None)

    def save_model(self, out: Path | None) -> Path:
        path = site_folder(out, self._link.route.site, self._welcome) / MODEL
        binding = self._worker.binding
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_model(path, binding.layout.unpack(binding.dump_whole()), self._welcome.job)
        except OSError as error:
            raise FedcoreError(
                f"Cannot write {path}: {error.strerror}. The server has the same file."
            ) from None
        return path

    def _prepare(self, welcome: Welcome) -> tuple[Binding, int]:
        self._on_welcome(welcome)
        with _computing:
            self._welcome, self._worker = welcome, Worker(welcome.job, welcome.share, self._choices)
        return self._worker.binding, self._worker.examples

    def _work(self, task: Task, weights: Tensors) -> None:
        link, job, began = self._link, self._welcome.job, time.monotonic()
        try:
            with _computing:
                reply, tensors = self._worker.answer(task, weights, link.has_mail)
        except Exception as error:
            report_failure(link, task, error)
            self._failures += 1
            problem = f"Site {link.route.site}'s task failed with {summarise(error)}"
            if self._failures >= FAILURES_IN_A_ROW:
                raise FedcoreError(f"Site {link.route.site}'s last {self._failures} tasks failed.") from error
            logger.warning("%s", problem)
            return
        self._failures = 0
        if task.kind == "train":
            link.wait_for_mail(began + self._seconds_per_row * reply.examples * job.epochs - time.monotonic())
            scores = "".join(f"  {name} {value:.3f}" for name, value in reply.metrics.items())
            logger.info("round %d/%d%s", task.round, job.rounds, scores)
        if not link.has_mail():  # otherwise training was cut short
            link.answer(reply, tensors)
