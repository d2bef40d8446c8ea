"""Local rules: hooks on the one training loop."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from fedcore.pieces import NonNegative, Slot


class LocalRule:
    """Plain minibatch training."""

    shares = True  # whether the site sends what it has learnt
    # Stays at the site and survives a restart. It is always as it was after the last update that counted.
    state: dict[str, Any]

    def receive(self, model: nn.Module) -> None:
        """Called when the model holds the global weights, before it is trained, scored or saved."""

    def keep(self, model: nn.Module) -> None:
        """Called after training, to put in `state` whatever `receive` will need."""

    def start(self, weights: Sequence[Tensor]) -> None:
        """Called with the global weights, before the first step of each task."""

    def adjust(self, weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """Change the gradients in place, before each step."""


LOCAL_RULES: Slot[LocalRule] = Slot("local", base=LocalRule)
LOCAL_RULES.register("plain")(LocalRule)


@LOCAL_RULES.register("prox")
class Proximal(LocalRule):
    """Adds mu/2 times the squared distance from the global model to the loss (Li et al. 2020)."""

    def __init__(self, *, mu: NonNegative = 0.01) -> None:
        self._mu = mu
        self._anchors: list[Tensor] = []

    def start(self, weights: Sequence[Tensor]) -> None:
        self._anchors = [weight.clone() for weight in weights]

    def adjust(self, weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        for weight, gradient, anchor in zip(weights, gradients, self._anchors, strict=True):
            gradient.add_(weight - anchor, alpha=self._mu)


@LOCAL_RULES.register("alone")
class Alone(LocalRule):
    """The baseline without federation: each site trains and scores a model of its own."""

    shares = False

    def receive(self, model: nn.Module) -> None:
        if self.state:
            model.load_state_dict(self.state)

    def keep(self, model: nn.Module) -> None:
        self.state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
