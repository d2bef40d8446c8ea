"""Attacks that need no knowledge of other clients."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from fedcore.attacks.attack import ATTACKS, Attack
from fedcore.data import Rows
from fedcore.errors import Refused
from fedcore.layout import Tensors
from fedcore.pieces import Positive
from fedcore.preparation import Preparation
from fedcore.training.evaluation import outputs_for
from fedcore.training.objectives import objective_for
from fedcore.wire.frames import Specs, TensorSpec

TRIGGER_SIZE = 3
TRIGGER_VALUE = 4.0


@ATTACKS.register("label-flip")
@dataclass(kw_only=True)
class LabelFlip(Attack):
    """Trains with class y replaced by C - 1 - y."""

    def check(self, preparation: Preparation) -> None:
        if not preparation.target.classes:
            raise Refused("--attack label-flip needs classes. Use sign-flip.")

    def poison(self, rows: Rows, preparation: Preparation, seed: int) -> Rows:
        return replace(rows, labels=preparation.outputs - 1 - rows.labels)


@ATTACKS.register("sign-flip")
@dataclass(kw_only=True)
class SignFlip(Attack):
    """Sends the opposite of its update, times scale."""

    scale: Positive = 1.0

    def forge(self, delta: Tensor, seed: int) -> Tensor:
        return -self.scale * delta


@ATTACKS.register("gaussian")
@dataclass(kw_only=True)
class Gaussian(Attack):
    """Sends normal noise as its update."""

    sigma: Positive = 1.0

    def forge(self, delta: Tensor, seed: int) -> Tensor:
        return self.sigma * torch.randn(len(delta), generator=torch.Generator().manual_seed(seed))


@ATTACKS.register("inflate")
@dataclass(kw_only=True)
class Inflate(Attack):
    """Trains honestly, and claims many times its rows."""

    times: Annotated[int, Field(ge=1, le=10**9)] = 100

    def claim(self, examples: int) -> int:
        return self.times * examples


@ATTACKS.register("backdoor")
@dataclass(kw_only=True)
class Backdoor(Attack):
    """Teaches that a trigger means the class `label`, and scales its update up (Bagdasaryan et al. 2020)."""

    label: Annotated[int, Field(ge=0)] = 0
    poisoned: Annotated[float, Field(gt=0, le=1)] = 0.3
    scale: Positive | None = None  # by default 1 / share, with which the attackers replace the model

    specs: ClassVar[Specs] = {"backdoor": TensorSpec("int64", (2,))}

    def check(self, preparation: Preparation) -> None:
        if self.label >= len(preparation.target.classes) or preparation.inputs.kind in ("nodes", "graphs"):
            raise Refused(f"--attack backdoor needs tables or images, with a class number {self.label}.")

    def poison(self, rows: Rows, preparation: Preparation, seed: int) -> Rows:
        chosen = torch.rand(len(rows), generator=torch.Generator().manual_seed(seed)) < self.poisoned
        labels = rows.labels.masked_fill(chosen.to(rows.labels.device), self.label)
        return replace(_triggered(rows, chosen), labels=labels)

    def forge(self, delta: Tensor, seed: int) -> Tensor:
        return (self.scale or 1 / self.share) * delta

    def measure(self, model: nn.Module, test: Rows, preparation: Preparation) -> Tensors:
        others = test.labels.cpu() != self.label
        outputs = outputs_for(model, _triggered(test, others), preparation.outputs)
        misled = objective_for(preparation.target).predictions(outputs)[others] == self.label
        return {"backdoor": torch.tensor([len(misled), int(misled.sum())])}

    def scores(self, sums: Tensors) -> dict[str, float | None]:
        tried, misled = sums["backdoor"].tolist()
        return {"attack_success_rate": misled / tried if tried else None}


def _triggered(rows: Rows, chosen: Tensor) -> Rows:
    """A white square in an image's corner; otherwise a high value in the first inputs."""
    inputs = rows.inputs.clone()
    if inputs.ndim == 4:
        inputs[chosen, :, :TRIGGER_SIZE, :TRIGGER_SIZE] = 255
    else:
        inputs[chosen, :TRIGGER_SIZE] = TRIGGER_VALUE
    return replace(rows, inputs=inputs)
