"""From the model and the aggregate to the next model. A step sees trainable entries only."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from fedcore.pieces import Decay, Positive, Slot, Stateful


class ServerStep(Stateful, ABC):
    # Whether an update is measured from the server's present model, rather than from the site's start.
    from_present = False

    @property
    def statistics_rate(self) -> float:
        """How far buffers move towards the aggregate's. Within 0 to 1, so a variance stays positive."""
        return 1.0

    @abstractmethod
    def apply(self, weights: Tensor, delta: Tensor) -> Tensor:
        """Return new weights. `delta` may be overwritten; `weights` may not, as downloads still read it.

        Put new tensors in `state` instead of changing the old: a step that overflows is then undone.
        """


SERVER_STEPS: Slot[ServerStep] = Slot("server_step", base=ServerStep)


@SERVER_STEPS.register("sgd")
@dataclass(kw_only=True)
class Sgd(ServerStep):
    """Adds the aggregate, times lr. With momentum it is FedAvgM (Hsu et al. 2019)."""

    lr: Positive = 1.0
    momentum: Decay = 0.0
    nesterov: bool = False

    def apply(self, weights: Tensor, delta: Tensor) -> Tensor:
        if self.momentum:
            velocity = delta.add(self.state.get("velocity", 0), alpha=self.momentum)
            self.state["velocity"] = velocity
            delta = delta.add_(velocity, alpha=self.momentum) if self.nesterov else delta.copy_(velocity)
        return torch.add(weights, delta, alpha=self.lr, out=delta)


@SERVER_STEPS.register("qhm")
@dataclass(kw_only=True)
class QuasiHyperbolic(ServerStep):
    """Adds lr times a blend of the aggregate and its long-run mean (Ma and Yarats 2019).

    Stale updates make ordinary momentum diverge. Here the direct part keeps the model steady, while the
    slow part speeds it up wherever updates agree for long.
    """

    lr: Positive = 6.0
    nu: Annotated[float, Field(ge=0, le=1)] = 0.83
    momentum: Decay = 0.98

    def apply(self, weights: Tensor, delta: Tensor) -> Tensor:
        mean = self.state["mean"] = self.state.get("mean", delta.new_zeros(())).lerp(delta, 1 - self.momentum)
        return torch.add(weights, delta.lerp_(mean, self.nu), alpha=self.lr, out=delta)


@SERVER_STEPS.register("mix")
@dataclass(kw_only=True)
class Mix(ServerStep):
    """Blends in the site's whole model by alpha times the discount: FedAsync (Xie et al. 2019)."""

    alpha: Annotated[float, Field(gt=0, le=1)] = 0.6
    from_present = True

    @property
    def statistics_rate(self) -> float:
        return self.alpha

    def apply(self, weights: Tensor, delta: Tensor) -> Tensor:
        return torch.add(weights, delta, alpha=self.alpha, out=delta)


@SERVER_STEPS.register("adam")
@dataclass(kw_only=True)
class Adam(ServerStep):
    """FedAdam, with no bias correction and moments that start at zero (Reddi et al. 2021)."""

    lr: Positive = 0.01
    beta1: Decay = 0.9
    beta2: Decay = 0.99
    epsilon: Positive = 1e-3

    def apply(self, weights: Tensor, delta: Tensor) -> Tensor:
        zero = delta.new_zeros(())
        mean = self.state["mean"] = self.state.get("mean", zero).lerp(delta, 1 - self.beta1)
        square = self.state["square"] = self.second_moment(self.state.get("square", zero), delta.square_())
        return torch.addcdiv(weights, mean, square.sqrt().add_(self.epsilon), value=self.lr, out=delta)

    def second_moment(self, old: Tensor, squares: Tensor) -> Tensor:
        return old.lerp(squares, 1 - self.beta2)


@SERVER_STEPS.register("yogi")
@dataclass(kw_only=True)
class Yogi(Adam):
    """FedYogi: FedAdam, with a second moment that shrinks only slowly (Reddi et al. 2021)."""

    def second_moment(self, old: Tensor, squares: Tensor) -> Tensor:
        return old.addcmul(squares, (old - squares).sign_(), value=self.beta2 - 1)


@SERVER_STEPS.register("adagrad")
class Adagrad(Adam):
    """FedAdagrad: divides by the root of the sum of all squared aggregates (Reddi et al. 2021)."""

    def __init__(self, *, lr: Positive = 0.1, epsilon: Positive = 1e-3) -> None:
        super().__init__(lr=lr, beta1=0.0, epsilon=epsilon)

    def second_moment(self, old: Tensor, squares: Tensor) -> Tensor:
        return old + squares
