"""A party: a function from a call and its letters to an answer and more letters, under either port."""

import os
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np
import torch

from fedcore.data import Samples
from fedcore.errors import BadUpdate, Refused
from fedcore.identity.signing import Identity
from fedcore.job import Job
from fedcore.messages import Advert, Call, Welcome
from fedcore.tables import Table
from fedcore.vertical.alignment import Keys
from fedcore.vertical.columns import inputs_of
from fedcore.vertical.learner import Learner
from fedcore.vertical.linear import LinearLearner
from fedcore.vertical.networks import NetworkLearner
from fedcore.vertical.part import Part
from fedcore.vertical.plan import VerticalPlan, make_vertical_plan
from fedcore.vertical.post import Post
from fedcore.vertical.schedule import PREDICT, Schedule


@dataclass(frozen=True, kw_only=True)
class Belongings:
    """What a party brings."""

    table: Table
    key: str
    identity: Identity
    target: str | None = None
    secret: bytes = b""
    is_simulated: bool = False


class Member:
    """Meeting the others and matching rows. Each action is a method, and `open` begins a new session."""

    learner: Learner

    def __init__(self, job: Job, run: str, own: Belongings) -> None:
        self.plan, self.job, self.run, self.own = make_vertical_plan(job), job, run, own
        self._keys = Keys(own.table, own.key)

    def answer(self, call: Call, mail: memoryview) -> tuple[bytes, float]:
        """The reply's mail, and the work that it took."""
        letters, terms = msgpack.unpackb(mail, use_list=False)
        if learner := getattr(self, "learner", None):
            learner.round, learner.work = call.round, 0
        for sender, sealed in letters:
            if (letter := self.post.open(sender, sealed)).topic in ("secret", "labelled"):
                self._notes[letter.topic][sender] = letter.data
            else:
                self.learner.receive(sender, letter)
        if not (action := getattr(self, f"do_{call.action}", None)):
            raise BadUpdate(f"The server asked for '{call.action}', which this party did not join for.")
        told, (outbox, self.post.outbox) = action(*terms), (self.post.outbox, [])
        return msgpack.packb([outbox, told]), learner.work if learner else 0

    def do_open(self, session: int) -> Advert:
        self.post = Post(self.own.identity, f"{self.run}/{session}", self.own.secret)
        self._notes: dict[str, dict[int, bytes]] = {"secret": {}, "labelled": {}}
        return self.post.advert

    def do_meet(self, *adverts: tuple[Any, ...]) -> None:
        """The first party draws the key of the hash."""
        self.post.meet([Advert(*advert) for advert in adverts])
        if self.post.me == 0:
            self._tell_all("secret", os.urandom(32))

    def _tell_all(self, topic: str, data: bytes) -> None:
        self._notes[topic][self.post.me] = data
        for other in self.post.others:
            self.post.send(other, topic, data)

    def do_hash(self) -> bytes:
        return self._keys.tokens(self._notes["secret"][0])

    def do_embed(self, stream: int, step: int) -> None:
        self.learner.embed(stream, step)

    def _learner_for(self, plan: VerticalPlan, part: Part, *rest: Any) -> Learner:
        if plan.method.is_linear:
            return LinearLearner(plan, part, *rest)
        learner = NetworkLearner(plan, part, *rest)
        learner.noise_seed = self.job.seed if self.own.is_simulated else None
        return learner


class Predictor(Member):
    """A party with its trained part, and new rows."""

    def __init__(self, welcome: Welcome, own: Belongings, part: Part) -> None:
        job, run = welcome.job.model_copy(update={"model": part.about.model, "codec": None}), welcome.run
        if run != part.about.run or job.vertical != part.about.method:
            raise Refused("The server is not predicting with this model's run. Start it with --predict RUN.")
        super().__init__(job, run, own)
        self._part, self.outputs = part, torch.empty(0)
        self._inputs = inputs_of(Samples(own.table), part.about.columns)

    def do_match(self, flags: bytes) -> None:
        if tuple(self.post.parties) != self._part.about.parties:
            raise BadUpdate("The parties are not those that trained this model.")
        self.rows, _ = self._keys.matched(flags)
        labelled = {holder: np.zeros(len(self.rows), bool) for holder in self._part.about.holders}
        schedule = Schedule(self.job, self.plan.method, labelled)
        self.learner = self._learner_for(
            self.plan, self._part, schedule, self.post, self._inputs[self.rows], torch.empty(0)
        )

    def do_predict(self) -> None:
        self.outputs = self.learner.outputs(PREDICT)
