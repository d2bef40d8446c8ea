"""Local optimisers, new for each task.

These use torch's functional forms: building a `torch.optim.Optimizer` imports the compiler, which adds
a second to every site's first round.
"""

import torch
from torch import Tensor
from torch.optim.adam import adam


class Sgd:
    def __init__(self, weights: list[Tensor], lr: float) -> None:
        self.weights, self.lr = weights, lr
        self.state: list[list[Tensor]] = []

    def __call__(self, gradients: list[Tensor]) -> None:
        torch._foreach_add_(self.weights, gradients, alpha=-self.lr)


class Adam(Sgd):
    def __init__(self, weights: list[Tensor], lr: float) -> None:
        super().__init__(weights, lr)
        means, squares = (list(map(torch.zeros_like, weights)) for _ in range(2))
        self.state = [means, squares, [torch.tensor(0.0) for _ in weights]]

    def __call__(self, gradients: list[Tensor]) -> None:
        means, squares, counts = self.state
        adam(
            *(self.weights, gradients, means, squares, [], counts),
            foreach=True,
            lr=self.lr,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            weight_decay=0,
            amsgrad=False,
            maximize=False,
        )


OPTIMIZERS: dict[str, type[Sgd]] = {"sgd": Sgd, "adam": Adam}
