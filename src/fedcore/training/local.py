"""Local rules: hooks on the one training loop."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedcore.pieces import Decay, NonNegative, Slot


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

    @property
    def is_personal(self) -> bool:
        """Whether a site's model may differ from the global one."""
        return type(self).receive is not LocalRule.receive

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


@LOCAL_RULES.register("aso")
class Aso(Proximal):
    """ASO-Fed: prox, with each gradient less the last, plus a running mean of those (Chen et al. 2020)."""

    def __init__(self, *, mu: NonNegative = 0.5, beta: Decay = 0.001) -> None:
        super().__init__(mu=mu)
        self._beta = beta

    def start(self, weights: Sequence[Tensor]) -> None:
        for name in ("last", "mean"):  # copies, since the state from before this task must stay as it is
            kept = self.state.get(name) or map(torch.zeros_like, weights)
            self.state[name] = [own.to(w.device, copy=True) for own, w in zip(kept, weights, strict=True)]

    def adjust(self, weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        for gradient, last, mean in zip(gradients, self.state["last"], self.state["mean"], strict=True):
            correction = mean - last
            mean.lerp_(last, 1 - self._beta)
            last.copy_(gradient)
            gradient.add_(correction)


@LOCAL_RULES.register("alone")
class Alone(LocalRule):
    """The baseline without federation: each site trains and scores a model of its own."""

    shares = False

    def receive(self, model: nn.Module) -> None:
        if self.state:
            model.load_state_dict(self.state)

    def keep(self, model: nn.Module) -> None:
        self.state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
