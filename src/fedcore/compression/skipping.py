from collections.abc import Mapping
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from fedcore.aggregation.sums import length
from fedcore.compression.codec import CODECS, Exact
from fedcore.pieces import Positive

RECENT = 10  # steps


@CODECS.register("skip")
class Skip(Exact):
    """A site adds up its updates until they are long beside the model's recent steps (ours, after
    Lu et al. 2020). For fewer uploads."""

    feedback = True

    def __init__(self, *, c: Positive = 0.1, most: PositiveInt = 5) -> None:
        self._c, self.most_skips = c, most

    def terms(self) -> Mapping[str, Any]:
        if "squares" not in self.state:
            return {}
        return {"threshold": float((self._c * self.state["squares"].mean()).sqrt())}

    def moved(self, before: Tensor, after: Tensor) -> None:
        square = torch.tensor([min(length(after - before), 1e30) ** 2], dtype=torch.float64)
        self.state["squares"] = torch.cat([self.state.get("squares", square[:0])[1 - RECENT :], square])
