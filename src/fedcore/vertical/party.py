"""A party in training: its labels, its checkpoints and its scores."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedcore.client.memory import Memory
from fedcore.data.splits import TEST, TRAIN, VALIDATION
from fedcore.errors import BadData, FedcoreError
from fedcore.job import Job
from fedcore.layout import sha256
from fedcore.messages import Task
from fedcore.preparation import Preparation, Question, Target
from fedcore.runs.claim import MODEL
from fedcore.vertical.columns import OwnColumns, inputs_of
from fedcore.vertical.contributions import MOST_ROWS, contributions
from fedcore.vertical.member import Belongings, Member
from fedcore.vertical.networks import NetworkLearner
from fedcore.vertical.part import Description, Part
from fedcore.vertical.schedule import SCORE, SNAPSHOT, VALIDATE, Schedule

KEPT_ROUNDS = 3  # the server may go back to either of its two checkpoints
FEWEST_LABELS = 30


class Party(Member):
    def __init__(self, job: Job, run: str, own: Belongings, memory: Memory | None, folder: Path) -> None:
        """A simulated party never restarts, so it has no `memory`."""
        super().__init__(job, run, own)
        self._memory, self.folder = memory, folder
        self._all = OwnColumns(own.table, own.key, job, own.target)

    def do_match(self, flags: bytes) -> tuple[bool, list[str]]:
        """Whether it holds labels, and which of the columns that the job names it has."""
        rows, self._digest = self._keys.matched(flags)
        self._columns = self._all.keep(rows)
        if self._all.holds_labels:
            self._tell_all("labelled", np.packbits(self._columns.labelled()).tobytes())
        return self._all.holds_labels, self._all.named

    def do_divide(self) -> tuple[int, int]:
        """The training rows, and the steps in an epoch of this party's stream."""
        count, notes = len(self._columns.samples), self._notes["labelled"].items()
        labelled = {
            p: np.unpackbits(np.frombuffer(data, np.uint8), count=count).view(bool) for p, data in notes
        }
        self._schedule = schedule = Schedule(self.job, self.plan.method, labelled)
        self._owned = schedule.owned(self.post.me, TRAIN, VALIDATION, TEST)
        if self._all.holds_labels and len(self._owned) < FEWEST_LABELS:
            problem = f"labels for only {len(self._owned)} of the shared rows, and needs {FEWEST_LABELS}"
            raise BadData(
                f"This party has {problem}. Add labels, or remove that column.", f"it has {problem}"
            )
        return len(schedule.train), schedule.steps(self.post.me)

    def do_survey(self, question: Question, draft: str | None) -> str:
        """About the labels: their kind, the classes, and counts or sums."""
        inspector = self._columns.label_inspector(self._owned, self._schedule.train)
        return inspector.answer(
            question, Preparation.model_validate_json(draft) if draft else None
        ).model_dump_json()

    def do_build(self, outputs: int, target: str | None, rounds: int) -> dict[str, Any]:
        """From the state after that many rounds. It tells the names of its columns."""
        schedule, columns = self._schedule, self._columns.prepare(self._schedule.train)
        about = Description(
            run=self.run,
            method=self.job.vertical or "",
            parties=tuple(self.post.parties),
            holders=tuple(schedule.holders),
            outputs=outputs,
            place=self.post.me,
            key=self.own.key,
            model=self.job.model,
            columns=columns,
            target=Target.model_validate_json(target) if target else None,
        )
        known = np.flatnonzero(self._columns.labelled()) if about.target else self._owned
        known = known[schedule.owners[known] >= 0]
        labels = self._columns.labels(known, about.target) if about.target else torch.empty(0)
        inputs = inputs_of(self._columns.samples, columns)
        self.learner = self._learner_for(
            self.plan, Part(about, self.job.seed), schedule, self.post, inputs, labels
        )
        self._basis = [self._digest, sha256({"inputs": inputs, "labels": labels})]
        if rounds:
            self._resume(rounds)
        digest = columns.digest() if columns else {"features": [], "left_out": {}}
        return {"features": digest["features"], "left_out": digest["left_out"]}

    def _recall(self, rounds: int) -> dict[str, Any]:
        assert self._memory
        return self._memory.recall(
            Task(id=0, kind="train", lineage=tuple(range(rounds, 0, -1))[:KEPT_ROUNDS])
        )

    def _resume(self, rounds: int) -> None:
        if not (state := self._recall(rounds)):
            raise BadData(
                f"This party's part of the model is not in {self.folder}. "
                "Join from the same folder and with the same --out as before.",
                "it has lost its part of the model",
            )
        if state["basis"] != self._basis:
            problem = "The shared rows, or their values at this party, have changed since the run began"
            raise BadData(f"{problem}. Join with the same files, or start a new run.", problem.lower())
        self.learner.restore(state)

    def do_save(self, rounds: int) -> None:
        if self._memory:
            self._memory.file(Task(id=rounds, kind="train"), self.learner.state() | {"basis": self._basis})
            self._recall(rounds)  # which drops the older ones

    def do_learn(self, stream: int, step: int) -> float:
        return self.learner.learn(stream, step)

    def do_share(self) -> None:
        assert isinstance(self.learner, NetworkLearner)
        self.learner.share_head()

    def do_merge(self) -> None:
        assert isinstance(self.learner, NetworkLearner)
        self.learner.merge_heads()

    def _labels_at(self, step: int) -> Tensor:
        return self.learner.labels[self._schedule.rows(self.post.me, step)]

    def do_validate(self) -> tuple[int, float]:
        return self.learner.objective.validation(self.learner.outputs(VALIDATE), self._labels_at(VALIDATE))

    @torch.no_grad()
    def do_score(self) -> tuple[dict[str, Any], list[float]]:
        """The test sums, and each party's contribution."""
        learner, labels = self.learner, self._labels_at(SCORE)
        embeddings = learner.embeddings(SCORE)

        def score(some: list[Tensor]) -> float:
            own = learner.objective.sums(learner.part.combine(some), labels[:MOST_ROWS])
            return learner.objective.scores(own)[learner.objective.score] or 0

        sums = learner.objective.sums(learner.part.combine(embeddings), labels)
        return _listed(sums), contributions([own[:MOST_ROWS] for own in embeddings], score)

    def do_alone(self) -> dict[str, Any]:
        """The test sums of a model that this holder trains on its own columns and labels."""
        joint, me = self.learner, self.post.me
        about = joint.part.about.model_copy(
            update={"parties": (self.post.parties[me],), "holders": (0,), "place": 0}
        )
        alone = self._learner_for(
            self.plan,
            Part(about, self.job.seed),
            self._schedule.of_only(me),
            None,
            joint.inputs,
            joint.labels,
        )
        steps = alone.schedule.steps(0)
        for alone.round in range(1, self.job.rounds + 1):
            for step in [
                *[SNAPSHOT] * (alone.method.estimator == "svrg"),
                *range((alone.round - 1) * steps, alone.round * steps),
            ]:
                alone.learn(0, step)
        return _listed(alone.objective.sums(alone.outputs(SCORE), self._labels_at(SCORE)))

    def do_keep(self) -> str:
        path = self.folder / MODEL
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self.learner.part.save(path)
        except OSError as error:
            raise FedcoreError(f"Cannot write {path}: {error.strerror}.") from None
        return sha256(self.learner.part.state_dict())


def _listed(sums: dict[str, Tensor]) -> dict[str, Any]:
    return {name: own.flatten().tolist() for name, own in sums.items()}
