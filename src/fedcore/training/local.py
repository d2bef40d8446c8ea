"""Local rules: hooks on the one training loop."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from fedcore.pieces import NonNegative, Slot


class Pull(NamedTuple):
    """Every step adds `strength * weight + offset` to each weight's gradient."""

    strength: float
    offsets: Sequence[Tensor]


class LocalRule:
    """Plain minibatch training."""

    shares = True  # whether the site sends what it has learnt
    # Stays at the site and survives a restart. It is always as it was after the last update that counted.
    state: dict[str, Any]

    def receive(self, model: nn.Module) -> None:
        """Called when the model holds the global weights, before it is trained, scored or saved."""

    def keep(self, model: nn.Module) -> None:
        """Called after training, to put in `state` whatever `receive` will need."""

    def pull(self, weights: Sequence[Tensor]) -> Pull | None:
        """Called with the global weights before each task: one site's, or many sites' along a first axis."""
        return None

    @property
    def only_pulls(self) -> bool:
        """Whether it leaves the other hooks alone. Only then can sites train together."""
        return all(
            getattr(type(self), hook) is getattr(LocalRule, hook)
            for hook in ("receive", "keep", "start", "adjust")
        )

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

    def pull(self, weights: Sequence[Tensor]) -> Pull:
        return Pull(self._mu, [-self._mu * weight for weight in weights])


@LOCAL_RULES.register("alone")
class Alone(LocalRule):
    """The baseline without federation: each site trains and scores a model of its own."""

    shares = False

    def receive(self, model: nn.Module) -> None:
        if self.state:
            model.load_state_dict(self.state)

    def keep(self, model: nn.Module) -> None:
        self.state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
