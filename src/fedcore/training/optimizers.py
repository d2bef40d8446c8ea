"""Local optimisers, new for each task.

These use torch's functional forms: building a `torch.optim.Optimizer` imports the compiler, which adds
a second to every site's first round.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim.adam import adam as adam_step
from torch.optim.sgd import sgd as sgd_step

Step = Callable[[list[Tensor]], None]


def sgd(weights: list[Tensor], lr: float) -> Step:
    def step(gradients: list[Tensor]) -> None:
        sgd_step(
            weights,
            gradients,
            [None] * len(weights),
            lr=lr,
            weight_decay=0,
            momentum=0,
            dampening=0,
            nesterov=False,
            maximize=False,
        )

    return step


def adam(weights: list[Tensor], lr: float) -> Step:
    means = [torch.zeros_like(weight) for weight in weights]
    squares = [torch.zeros_like(weight) for weight in weights]
    counts = [torch.tensor(0.0) for _ in weights]

    def step(gradients: list[Tensor]) -> None:
        adam_step(
            weights,
            gradients,
            means,
            squares,
            [],
            counts,
            lr=lr,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            weight_decay=0,
            amsgrad=False,
            maximize=False,
        )

    return step


OPTIMIZERS = {"sgd": sgd, "adam": adam}
