from dataclasses import dataclass

from fedcore.aggregation.base import Update
from fedcore.aggregation.fronts import FRONTS, Front
from fedcore.pieces import NonNegative

MEMORY, EPSILON = 0.95, 1e-7


@FRONTS.register("taylor")
@dataclass(kw_only=True)
class Taylor(Front):
    """Corrects a stale update for how far the model has moved since: DC-ASGD (Zheng et al. 2017)."""

    compares = False

    adaptive: bool = True
    strength: NonNegative | None = None  # the paper's lambda: 2 if adaptive, and otherwise 0.04

    def apply(self, updates: list[Update]) -> list[Update]:
        """The paper has one gradient. For several local steps their mean stands in, which is a heuristic."""
        strength = (2 if self.adaptive else 0.04) if self.strength is None else self.strength
        for update in updates:
            assert update.start is not None
            reach = max(update.lr * update.steps, 1e-12)
            curvature = (update.delta / reach).square_().clamp_(max=1e30)
            if self.adaptive:
                mean = self.state.get("square", curvature.new_zeros(())).lerp(curvature, 1 - MEMORY)
                self.state["square"] = mean
                curvature /= (mean + EPSILON).sqrt_()
            update.delta.addcmul_(curvature, self.overview.weights - update.start, value=-strength * reach)
        return updates
