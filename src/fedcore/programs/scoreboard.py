"""The score during training. It costs no traffic: each site scores the weights it gets before training."""

import math

from fedcore.messages import Validation

PANEL = 100


class Scoreboard:
    """Pools the latest validation sums of the last hundred sites to answer.

    Counting each site once keeps fast sites from dominating. The score lags the model by a task.
    """

    def __init__(self) -> None:
        self._latest: dict[str, Validation] = {}

    def record(self, site_id: str, sums: Validation | None) -> None:
        self._latest.pop(site_id, None)
        self._latest[site_id] = sums or Validation(0, 0, 0.0)
        if len(self._latest) > PANEL:
            del self._latest[next(iter(self._latest))]

    def represents(self, sites: int) -> bool:
        return len(self._latest) >= min(PANEL, sites)

    def scores(self) -> dict[str, float]:
        rows = sum(sums.rows for sums in self._latest.values())
        if not rows:
            return {}
        scores = {"accuracy": sum(sums.correct for sums in self._latest.values()) / rows}
        loss = sum(sums.loss for sums in self._latest.values()) / rows
        return scores | ({"validation_loss": loss} if math.isfinite(loss) else {})
