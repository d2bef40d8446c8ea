"""Local rules: hooks on the one training loop."""

from collections.abc import Sequence

from torch import Tensor

from fedcore.pieces import NonNegative, Slot


class LocalRule:
    """Plain minibatch training."""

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
