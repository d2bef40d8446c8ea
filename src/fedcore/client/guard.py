"""All that a job's privacy, secure sums and ledger ask of one site, in one run."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from fedcore.data import Holding
from fedcore.errors import BadUpdate, Refused
from fedcore.identity.signing import Identity
from fedcore.job import Job
from fedcore.layout import PACKED, Layout, Tensors, Weights, is_finite
from fedcore.ledger.witness import Witness
from fedcore.messages import WITH_THE_MODEL, Failure, Findings, Reply, Step, Task, Turn, Welcome
from fedcore.preparation import Levels, Outline, Sums
from fedcore.preparing.findings import Inspector
from fedcore.privacy import Central
from fedcore.privacy.discretion import Discretion
from fedcore.secure.masker import Answered, Masker
from fedcore.secure.terms import Term, UpdateTerm

Response = tuple[Reply | Failure, Tensors]

DISCREET_TASKS = ("upload", "train", "secure", "evaluate", "finish")


class Guard:
    def __init__(
        self,
        job: Job,
        run: str,
        identity: Callable[[], Identity],
        discretion: Discretion | None = None,
        witness: Path | None = None,
    ) -> None:
        self._job, self.discretion = job, discretion
        self.is_private = bool(discretion or job.secure_aggregation)
        self._masker = Masker(run, identity(), job.fewest_updates) if job.secure_aggregation else None
        self._witness = Witness(run, identity(), witness) if job.ledger else None
        self.certificate = identity().der if job.ledger else b""
        self._examples: int | None = None  # of the update that waits for a secure sum, if one does
        self._surveyed_with = frozenset[str]()

    def divided(self, holding: Holding) -> Holding:
        return self.discretion.divided(holding) if self.discretion else holding

    def claimed(self, examples: int) -> int:
        return self.discretion.claimed_rows if self.discretion else examples

    @property
    def is_spent(self) -> bool:
        return bool(self.discretion and self.discretion.is_spent)

    def findings(self, welcome: Welcome, holding: Holding, inspector: Callable[[], Inspector]) -> Findings:
        assert welcome.question
        found: Outline | Levels | Sums | Turn
        if welcome.step:
            found = self._survey_step(welcome.step)
        elif self.discretion:
            found = self.discretion.findings(holding, welcome.question, welcome.preparation)
        else:
            found = inspector().answer(welcome.question, welcome.preparation)
        if self._masker and isinstance(found, Sums):
            flat = [value for sums in (*found.features, found.target) for value in sums]
            found = self._masker.hold(Term({"sums": torch.tensor(flat, dtype=torch.float64)}), 1)
        return Findings(number=welcome.number, findings=found)

    def _answer(self, step: Step | None) -> Answered:
        if not (self._masker and step):
            raise BadUpdate("the job has no secure sums")
        return self._masker.answer(step)

    def _survey_step(self, step: Step) -> Turn:
        try:
            turn, masked = self._answer(step)
            if step.phase == "unmask":  # the difference of two such sums would be one site's
                others = frozenset(site for site, _ in turn.revealed)
                if (self._surveyed_with or others) != others:
                    raise BadUpdate("its table has been summed with other sites' already")
                self._surveyed_with = others
        except BadUpdate as error:
            raise Refused(f"This site has left the survey: {error}.") from None
        return turn if masked is None else turn.model_copy(update={"masked": masked.tobytes()})

    def intercepted(self, task: Task, weights: Tensors) -> Response | None:
        """The answer, unless the task is for the site's loop."""
        if self._witness and task.kind in WITH_THE_MODEL:
            self._witness.see(task, weights)
        if task.kind == "secure":
            return self._step(task)
        if self.is_private and task.kind not in DISCREET_TASKS:
            return Failure(task=task.id, reason=f"a request of kind {task.kind}, which privacy forbids"), {}
        if self.discretion and (reason := self.discretion.objection(task)):
            return Failure(task=task.id, reason=reason, spent=self.is_spent and task.kind == "train"), {}
        return None

    def _step(self, task: Task) -> Response:
        try:
            turn, masked = self._answer(task.step)
        except BadUpdate as error:
            return Failure(task=task.id, reason=f"a refusal: {error}"), {}
        reply = Reply(task=task.id, turn=turn)
        tensors = {} if masked is None else {PACKED: torch.from_numpy(masked)}
        if tensors and self._examples is not None:
            return self.signed(reply.model_copy(update={"examples": self._examples}), tensors)
        return reply, tensors

    def sums(self, sums: Tensors) -> Tensors | Turn:
        sums, self._examples = self.discretion.scores(sums) if self.discretion else sums, None
        return self._masker.hold(Term(sums), 1) if self._masker else sums

    @property
    def masks(self) -> bool:
        return self._masker is not None

    def offer(self, reply: Reply, layout: Layout, values: Tensor, trained: Tensors) -> Response:
        """Hold an update for a secure sum. Its loss and scores go into that sum too."""
        assert self._masker
        buffers = layout.widen_role(trained, "statistic"), layout.widen_role(trained, "counter")
        if not (is_finite(values) and is_finite(buffers[0])):
            return Failure(
                task=reply.task, reason="an update that is not finite; lower the learning rate"
            ), {}
        clips = bool(self.discretion and isinstance(self.discretion.promise, Central))
        term = UpdateTerm(layout, Weights(values, *(own.clone() for own in buffers)), reply, clips=clips)
        self._examples, turn = reply.examples, self._masker.hold(term, max(1, reply.examples))
        return reply.model_copy(
            update={"withheld": True, "metrics": {}, "validation": None, "turn": turn}
        ), {}

    def signed(self, reply: Reply | Failure, tensors: Tensors) -> Response:
        if self._witness and isinstance(reply, Reply):
            return self._witness.signed(reply, tensors), tensors
        return reply, tensors
