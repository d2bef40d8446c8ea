"""What the server and a site say to each other. Only names and numbers: tensors travel beside a message."""

import math
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple, get_args

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from fedcore.errors import ProtocolError
from fedcore.job import Job
from fedcore.preparation import MAX_CLASSES, Levels, Outline, Plain, Preparation, Question, Sums

PROTOCOL = 1
MAX_REASON_LENGTH = 1000
MAX_METRICS = 32
MAX_METRIC_NAME = 64
MOST_WORK = 100

Count = Annotated[int, Field(ge=0, lt=2**63)]
Seconds = Annotated[float, Field(ge=0, le=1e12)]
Name = Annotated[str, Field(max_length=500)]
Reason = Annotated[str, Field(max_length=MAX_REASON_LENGTH)]
Role = Literal["trainable", "statistic", "counter", "frozen", "private", "alias"]
Resource = Literal["speed", "bandwidth", "memory", "battery", "cost"]
TaskKind = Literal[
    "upload",
    "probe",
    "labels",
    "rows",
    "train",
    "fetch",
    "secure",
    "validate",
    "evaluate",
    "global",
    "alone",
    "explain",
    "finish",
]
Phase = Literal["share", "mask", "confirm", "unmask"]
PHASES = get_args(Phase)
Blob = Annotated[bytes, Field(max_length=2**14)]
Key = Annotated[bytes, Field(min_length=32, max_length=32)]
Letters = Annotated[tuple[tuple[Name, Annotated[bytes, Field(max_length=64)]], ...], Field(fail_fast=True)]


def _seldom(default: Any) -> Any:
    """A field that travels only in the jobs that use it."""
    return Field(default, exclude_if=lambda value: value == default)


class Entry(NamedTuple):
    """One item of a model's state dict. An alias shares the memory of the entry named `owner`."""

    name: Name
    role: Role
    dtype: Name
    shape: Annotated[tuple[Count, ...], Field(max_length=16, fail_fast=True)]
    owner: Name | None = None


class Validation(NamedTuple):
    """Sums over a site's validation rows. `correct` is their number times the score, whichever that is."""

    rows: Count
    correct: float


class Advert(NamedTuple):
    """A site's fresh keys for one secure sum, signed with its certificate's."""

    site: Name
    rows: Annotated[int, Field(ge=1, lt=2**63)]
    mask_key: Key
    post_key: Key
    certificate: Blob
    signature: Blob


class Step(Plain):
    """The server's part in a secure sum. The first step gives the terms, and the others bring letters."""

    phase: Phase
    letters: Letters = _seldom(())  # by sender
    adverts: Annotated[tuple[Advert, ...], Field(fail_fast=True)] = _seldom(())  # of the neighbours
    weights: tuple[Annotated[float, Field(gt=0, le=1)], ...] = _seldom(())  # the site's own, then theirs
    bound: Annotated[float, Field(ge=1e-30, le=1e100)] = _seldom(1.0)  # of the weighted sum of any weight
    threshold: Count = _seldom(0)


class Turn(Plain):
    """A site's part."""

    advert: Advert | None = _seldom(None)
    letters: Letters = _seldom(())  # by recipient
    revealed: Letters = _seldom(())  # shares of secrets, by owner
    masked: bytes = _seldom(b"")  # in a survey, where no tensors travel


class Head(NamedTuple):
    """The ledger's line that seals a task's model, and the certificate of the server that signed it."""

    line: Blob
    certificate: Blob


class Message(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    def fields(self) -> dict[str, Any]:
        """As they travel."""
        return self.model_dump()


class Hello(Message):
    """Site: the first message. Later versions may only add to it, so that any can read it."""

    model_config = ConfigDict(extra="ignore")

    type: Literal["hello"] = "hello"
    protocol: int = PROTOCOL
    site: Name
    check_only: bool = False


class Admitted(Message):
    """Server: the certificate is good. Either side hangs up after `idle_seconds` of silence."""

    type: Literal["admitted"] = "admitted"
    idle_seconds: Annotated[float, Field(ge=1, le=86_400)]


class Refusal(Message):
    """Server: this site cannot take part, and should not try again unchanged."""

    type: Literal["refusal"] = "refusal"
    reason: Reason
    revoked: bool = False  # another certificate may do


class Welcome(Message):
    """Server: the run and its job. With a `question`, the preparation is a draft and another welcome follows.

    `share` is the site's part of a set that all sites have, and `fingerprint` tells whether it has that set.
    """

    type: Literal["welcome"] = "welcome"
    run: Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
    job: Job
    share: Count
    fingerprint: Name | None = None
    preparation: Preparation | None = None
    question: Question | None = None
    number: Count = 0  # of the question
    step: Step | None = _seldom(None)
    again: bool = _seldom(False)  # the site has opened an account of its privacy budget for this run

    def asks_the_same_as(self, other: "Welcome") -> bool:
        """Whether a site that is ready for one is ready for the other."""
        return all(
            getattr(self, key) == getattr(other, key) for key in ("run", "share", "preparation", "question")
        )


class Findings(Message):
    """Site: the answer to a question about my data."""

    type: Literal["findings"] = "findings"
    number: Count
    findings: Outline | Levels | Sums | Turn


class Ready(Message):
    """Site: my model and the size of my data. `holding` is a task from before a reconnection."""

    type: Literal["ready"] = "ready"
    entries: Annotated[tuple[Entry, ...], Field(fail_fast=True)]
    frozen_digest: Name
    examples: int
    holding: int | None = None
    resources: dict[Resource, Annotated[float, Field(ge=0, le=1e12)]] = {}
    shares_rows: bool = False
    spent: bool = _seldom(False)  # its privacy budget is used up
    certificate: Blob = _seldom(b"")  # whose key signs its updates


class Frozen(Message):
    """Server: the frozen weights, for a site whose own differ."""

    type: Literal["frozen"] = "frozen"
    digest: Name


class Task(Message):
    """Server: work to do, with the weights of `version` beside it. It replaces any earlier task."""

    type: Literal["task"] = "task"
    id: Count
    kind: TaskKind
    model: Count = 0  # 1 if the weights are for this site or its cluster, and not the global ones
    version: Count = 0
    round: Count = 0
    turn: Count = 0  # how many training tasks this site had before; it seeds the training
    rate: Annotated[float, Field(gt=0, le=1e6)] = 1.0  # times the job's learning rate
    work: Annotated[float, Field(gt=0, le=MOST_WORK)] = 1.0  # times the job's epochs
    seconds: Seconds | None = None  # after which the site should stop training, and send what it has
    threshold: Annotated[float, Field(ge=0)] | None = None  # an update no longer than this stays at the site
    kept: Annotated[float, Field(gt=0, le=1)] = 1.0  # the share of the update's entries to send
    rows: Annotated[int, Field(ge=1)] | None = None  # in a probe: how many to score, if not all
    wanted: Annotated[tuple[Count, ...], Field(max_length=MAX_CLASSES)] = ()  # raw rows of each class
    # The site's last task that counted, then those to which a crash could still roll the run back.
    lineage: Annotated[tuple[Count, ...], Field(max_length=8)] = ()
    pull: Annotated[float, Field(ge=0, le=1e6)] | None = _seldom(None)  # towards the weights, in ClusterFL
    step: Step | None = _seldom(None)
    head: Head | None = _seldom(None)


WITHOUT_WEIGHTS = ("upload", "labels", "rows", "fetch", "secure")
# `validate` comes with another site's, and `alone` with the initial one.
WITH_THE_MODEL = ("probe", "train", "evaluate", "global", "explain", "finish")
CLOSING = ("evaluate", "global", "alone", "explain", "finish")


class Call(Message):
    """Server: a step of vertical learning. Its terms and other parties' sealed letters travel beside it."""

    type: Literal["call"] = "call"
    id: Count
    action: Annotated[str, Field(pattern=r"^[a-z]{1,12}$")]
    round: Count = 0


class Remind(Message):
    """Server: I still want the answer to the task that you hold."""

    type: Literal["remind"] = "remind"
    task: Count


class Working(Message):
    """Site: my download or training has advanced since I last said so."""

    type: Literal["working"] = "working"


class Reply(Message):
    """Site: a task's result. `validation` scores the weights received, before any training."""

    type: Literal["reply"] = "reply"
    task: int
    examples: int = 0
    metrics: Annotated[
        dict[Annotated[str, Field(max_length=MAX_METRIC_NAME)], float], Field(max_length=MAX_METRICS)
    ] = {}
    validation: Validation | None = None
    work: Annotated[float, Field(ge=0, le=MOST_WORK)] = 1.0  # what it really did, as in a task
    seconds: Seconds = 0.0  # spent at the site; the rest of a task's time was the network's
    withheld: bool = False  # under the task's threshold, so no tensors come
    spent: bool = False  # this was the last update that its privacy budget pays for
    turn: Turn | None = None
    signature: Blob = b""  # for the ledger

    def finite_metrics(self) -> dict[str, float]:
        return {name: value for name, value in self.metrics.items() if math.isfinite(value)}

    def fields(self) -> dict[str, Any]:
        """Without those at their defaults, which would be a good part of a compressed upload."""
        return {"type": self.type, **self.model_dump(exclude_defaults=True)}


class Failure(Message):
    """Site: the task raised an error."""

    type: Literal["failure"] = "failure"
    task: int
    reason: Reason
    dropped_out: bool = False  # in an experiment: nothing went wrong, but there will be no answer
    spent: bool = _seldom(False)  # nor to any other training task


class Rejection(Message):
    """Server: your reply was not used."""

    type: Literal["rejection"] = "rejection"
    reason: Reason


class Goodbye(Message):
    """Site: I am leaving, by choice or because of `error`."""

    type: Literal["goodbye"] = "goodbye"
    error: Reason | None = None


FromSite = Hello | Findings | Ready | Working | Reply | Failure | Goodbye
FromServer = Admitted | Refusal | Welcome | Frozen | Task | Call | Remind | Rejection


def clipped(reason: str) -> str:
    return reason[:MAX_REASON_LENGTH]


@cache
def _adapter() -> TypeAdapter[FromSite | FromServer]:
    return TypeAdapter(Annotated[FromSite | FromServer, Field(discriminator="type")])


def read_message(fields: dict[str, Any]) -> Message:
    try:
        return _adapter().validate_python(fields)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False, include_context=False)[0]
        place = ".".join(map(str, first["loc"])) or "type"
        raise ProtocolError(f"a message is malformed at {place:.100}: {first['msg']:.200}") from None
