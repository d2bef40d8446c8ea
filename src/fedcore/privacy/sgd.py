"""DP-SGD: batches by coin, and each row's gradient clipped before their sum gets noise."""

import math
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fedcore.data import Rows
from fedcore.errors import Refused
from fedcore.keystream import Keystream
from fedcore.preparation import Preparation
from fedcore.privacy.promises import Steps
from fedcore.randomness import TORCH_GENERATOR
from fedcore.training.loop import Descent
from fedcore.training.objectives import Objective

GRADIENTS_AT_ONCE = 2**25  # values


def check_rows_are_apart(model: nn.Module, preparation: Preparation) -> None:
    """Clipping bounds a row's effect only if no other row's gradient depends on it."""
    if preparation.inputs.kind in ("nodes", "graphs") or preparation.target.task == "survival":
        what = "survival compares rows with each other" if preparation.target.event else "graphs have no rows"
        raise Refused(
            f"Privacy for each record needs a loss for each, and {what}. Use --dp central or local."
        )
    like = next(p for p in model.parameters() if p.requires_grad)
    inputs = torch.randn(3, *preparation.shape, generator=torch.Generator().manual_seed(0)).to(like)
    outputs = []
    for others in (1, -3):
        with TORCH_GENERATOR, torch.no_grad(), torch.random.fork_rng([like.device] if like.is_cuda else []):
            torch.manual_seed(0)  # for dropout
            outputs.append(model.train()(torch.cat([inputs[:1], others * inputs[1:]]))[0])
    if not torch.allclose(outputs[0], outputs[1], rtol=1e-3, atol=1e-5):
        raise Refused(
            "Privacy for each record needs a model that treats rows one by one, and this one mixes a batch's "
            "rows. Use GroupNorm or LayerNorm in place of BatchNorm."
        )


def with_row_gradients(model: nn.Module) -> None:
    """From now on, a backward pass in training leaves each row's gradient in `grad_sample`."""
    from opacus import GradSampleModule

    try:
        GradSampleModule(model, loss_reduction="sum")
    except NotImplementedError as error:
        raise Refused(f"Opacus cannot take this model's gradients row by row: {str(error)[:300]}") from None


class PrivateDescent(Descent):
    def __init__(
        self, model: nn.Module, rows: Rows, objective: Objective, steps: Steps, noise: Keystream
    ) -> None:
        super().__init__(model, rows, objective)
        self._steps, self._noise = steps, noise
        self._sizes = [parameter.numel() for parameter in self.parameters]

    def __iter__(self) -> Iterator[list[Tensor]]:
        steps, size = self._steps, sum(self._sizes)
        for _ in range(steps.number):
            batch = (self._noise.uniform(len(self.rows)) < steps.rate).nonzero()[:, 0]
            total = self._noise.normal(size).mul_(steps.multiplier * steps.clip).to(self.parameters[0].device)
            for part in batch.split(max(1, GRADIENTS_AT_ONCE // size)) if len(batch) else ():
                total += self._clipped_sum(part)
            parts = total.div_(steps.batch).split(self._sizes)
            yield [part.view_as(parameter) for part, parameter in zip(parts, self.parameters, strict=True)]

    def _clipped_sum(self, batch: Tensor) -> Tensor:
        outputs = self.rows.outputs(self.model, batch).float()
        with warnings.catch_warnings(action="ignore"):  # torch's, that the inputs need no gradient
            (self.objective.loss(outputs, self.rows.labels[batch]) * len(batch)).backward()
        by_row = torch.cat([_taken(parameter, len(batch)) for parameter in self.parameters], dim=1)
        # A row whose gradient is not finite counts for nothing: an error would show that it is there.
        by_row.nan_to_num_(0, 0, 0)
        factors = (self._steps.clip / torch.linalg.vector_norm(by_row, dim=1)).clamp_(max=1)
        return torch.matmul(factors, by_row)


def _taken(parameter: nn.Parameter, rows: int) -> Tensor:
    found, was_used = vars(parameter)["grad_sample"], parameter.grad is not None
    vars(parameter)["grad_sample"] = parameter.grad = None
    if found is None and not was_used:
        return parameter.new_zeros(rows, parameter.numel(), dtype=torch.float32)
    if not isinstance(found, Tensor) or math.prod(found.shape) != rows * parameter.numel():
        raise Refused(
            "Opacus cannot take this model's gradients row by row. Build it from torch.nn's layers."
        )
    return found.reshape(rows, -1).float()
