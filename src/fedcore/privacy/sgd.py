"""DP-SGD: batches by coin, and each row's gradient clipped before their sum gets noise."""

import math
import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from fedcore.data import Rows
from fedcore.errors import Refused
from fedcore.keystream import Keystream
from fedcore.preparation import Preparation
from fedcore.privacy.accounting import opacus
from fedcore.privacy.promises import Steps
from fedcore.randomness import TORCH_GENERATOR
from fedcore.text import summarise
from fedcore.training.loop import Descent, trainable
from fedcore.training.objectives import Objective, RowByRow

GRADIENTS_AT_ONCE = 2**25  # values


class RowGradients:
    """Opacus finds the length of each row's gradient, and a second pass then sums them, clipped."""

    def __init__(self, model: nn.Module, preparation: Preparation) -> None:
        """Raises Refused unless clipping would bound each row's effect on this model."""
        self._model, self._parameters = model, trainable(model)
        if preparation.inputs.kind in ("nodes", "graphs") or preparation.target.task == "survival":
            what = (
                "survival compares rows with each other"
                if preparation.target.event
                else "graphs have no rows"
            )
            raise Refused(
                f"Privacy for each record needs a loss for each, and {what}. Use --dp central or local."
            )
        if any(parameter.dtype.itemsize < 4 for parameter in self._parameters):
            raise Refused("Privacy for each record needs float32 weights: rounding would break its bound.")
        like = self._parameters[0]
        with TORCH_GENERATOR, torch.random.fork_rng([like.device] if like.is_cuda else []):
            inputs = torch.randn(3, *preparation.shape, generator=torch.Generator().manual_seed(0)).to(like)
            self._check_rows_are_apart(inputs)
            try:
                self._hook_in(inputs)
            except (NotImplementedError, AttributeError, RuntimeError, ValueError) as error:
                raise Refused(
                    f"Opacus cannot take this model's gradients row by row ({summarise(error)[:200]}). "
                    "Build it from torch.nn's layers, and use each weight through its layer."
                ) from None

    def _check_rows_are_apart(self, inputs: Tensor) -> None:
        outputs = []
        for others in (1, -3):
            torch.manual_seed(0)  # for dropout
            outputs.append(self._model.train()(torch.cat([inputs[:1], others * inputs[1:]]))[0].detach())
        if not torch.allclose(outputs[0], outputs[1], rtol=1e-3, atol=1e-5):
            raise Refused(
                "Privacy for each record needs a model that treats rows one by one, and this one mixes a "
                "batch's rows. Use GroupNorm or LayerNorm in place of BatchNorm."
            )

    def _hook_in(self, inputs: Tensor) -> None:
        # The shortcut for dense layers holds only if each is used once.
        is_plain = isinstance(self._model, nn.Sequential) and all(
            type(module).__module__.startswith(("torch.nn", "fedcore")) for module in self._model.modules()
        )
        is_plain &= len([*self._model.parameters()]) == len(
            [*self._model.named_parameters(remove_duplicate=False)]
        )
        self._hooks = opacus().GradSampleModuleFastGradientClipping(
            self._model, loss_reduction="sum", use_ghost_clipping=is_plain
        )
        with warnings.catch_warnings(action="ignore"):
            outputs = self._model(inputs)
        slopes = torch.randn_like(outputs)
        first = self.summed(outputs, slopes * (torch.arange(len(slopes)) == 0).to(slopes)[:, None], keep=True)
        if not math.isclose(self.lengths(outputs, slopes)[0], torch.linalg.vector_norm(first), rel_tol=1e-2):
            raise ValueError("it misses a part of them")

    def lengths(self, outputs: Tensor, slopes: Tensor) -> Tensor:
        with warnings.catch_warnings(action="ignore"):  # torch's, that the inputs need no gradient
            torch.autograd.grad(outputs, self._parameters, slopes, retain_graph=True, allow_unused=True)
        lengths: Tensor = self._hooks.get_norm_sample()
        return lengths

    def summed(self, outputs: Tensor, slopes: Tensor, *, keep: bool = False) -> Tensor:
        self._hooks.disable_hooks()
        with warnings.catch_warnings(action="ignore"):
            found = torch.autograd.grad(
                outputs, self._parameters, slopes, retain_graph=keep, materialize_grads=True
            )
        self._hooks.enable_hooks()
        return torch.cat([gradient.to_dense().flatten() for gradient in found])


class PrivateDescent(Descent):
    def __init__(
        self,
        model: nn.Module,
        rows: Rows,
        objective: Objective,
        by_row: RowGradients,
        steps: Steps,
        noise: Keystream,
    ) -> None:
        super().__init__(model, rows, objective)
        self._by_row, self._steps, self._noise = by_row, steps, noise
        self._sizes = [parameter.numel() for parameter in self.parameters]

    def __iter__(self) -> Iterator[Sequence[Tensor]]:
        steps, size = self._steps, sum(self._sizes)
        for _ in range(steps.number):
            total = self._noise.normal(size).mul_(steps.multiplier * steps.clip).to(self.parameters[0].device)
            for part in self._batch().split(max(1, GRADIENTS_AT_ONCE // size)):
                total += self._clipped_sum(part)
            parts = total.div_(steps.batch).split(self._sizes)
            yield [part.view_as(parameter) for part, parameter in zip(parts, self.parameters, strict=True)]

    def _batch(self) -> Tensor:
        """Drawing the gaps between the rows that are in it takes no coin for those that are not."""
        count, rate, places = len(self.rows), self._steps.rate, torch.tensor([-1])
        if rate == 1:
            return torch.arange(count)
        while places[-1] < count:
            gaps = self._noise.uniform(int(rate * count) + 64).log_().div_(math.log1p(-rate)).long() + 1
            places = torch.cat([places, places[-1] + gaps.cumsum(0)])
        return places[1:][places[1:] < count]

    def _clipped_sum(self, batch: Tensor) -> Tensor | float:
        if not len(batch):
            return 0.0
        assert isinstance(self.objective, RowByRow)
        outputs = self.rows.outputs(self.model, batch)
        _, slopes = self.objective.losses_and_slopes(outputs.detach(), self.rows.labels[batch])
        lengths = self._by_row.lengths(outputs, slopes)
        if not (is_finite := lengths.isfinite()).all():  # an error would show that such a row is there
            return self._clipped_sum(batch[is_finite.cpu()])
        return self._by_row.summed(outputs, slopes * (self._steps.clip / lengths).clamp_(max=1)[:, None])
