"""What a worker is given, and what it gives back."""

from typing import NamedTuple

from fedcore.client.memory import State
from fedcore.data import Rows
from fedcore.layout import Tensors
from fedcore.messages import Reply, Task
from fedcore.privacy.discretion import Discretion


class Member(NamedTuple):
    """One site's rows, encoded."""

    name: str
    train: Rows
    validation: Rows
    test: Rows
    attacks: bool
    shares_rows: bool
    discretion: Discretion | None


class Order(NamedTuple):
    member: Member
    task: Task
    weights: Tensors  # only read
    state: State


class Outcome(NamedTuple):
    reply: Reply
    tensors: Tensors
    state: State
    model: Tensors | None = None  # after an evaluation: the site's own, if no other machine has it
