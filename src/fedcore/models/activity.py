"""Signs that training advances, which tell a slow loop from a hung one without touching its device."""

from collections.abc import Iterable

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

_optimizer_steps = 0


def note_step(*_: object) -> None:
    global _optimizer_steps
    _optimizer_steps += 1


register_optimizer_step_post_hook(note_step)


def activity(weights: Iterable[Tensor]) -> int:
    """A number that rises as training goes on.

    A tensor's version counts its changes in place. Fused optimisers bypass it, so steps count too.
    """
    return _optimizer_steps + sum(tensor._version for tensor in weights if not tensor.is_inference())
