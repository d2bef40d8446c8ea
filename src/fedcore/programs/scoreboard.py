"""The score during training. It costs no traffic: each site scores the weights it gets before training."""

from collections.abc import Iterable
from itertools import islice

from fedcore.messages import Validation
from fedcore.selection import Site

PANEL = 100


class Scoreboard:
    """Pools the latest validation sums of the last hundred sites to answer.

    Counting each site once keeps fast sites from dominating. The score lags the model by a task.
    """

    def __init__(self, score: str, *, trust_reports: bool) -> None:
        """Sites with their own loop send no sums. With `trust_reports`, their reported accuracy stands in."""
        self._score, self._trust_reports = score, trust_reports
        self._latest: dict[str, tuple[float, float]] = {}  # rows, and how many of them were right
        self._losses: list[tuple[float, int]] = []

    def record(self, site: Site, sums: Validation | None) -> None:
        self._latest.pop(site.id, None)
        self._latest[site.id] = (sums.rows, sums.correct) if sums and sums.correct > -1e30 else (0, 0)
        if self._trust_reports and 0 <= site.metrics.get("accuracy", -1) <= 1:
            self._latest[site.id] = site.examples, site.examples * site.metrics["accuracy"]
        if len(self._latest) > PANEL:
            del self._latest[next(iter(self._latest))]
        if "loss" in site.metrics:
            self._losses.append((site.metrics["loss"], site.examples))

    def represents(self, sites: Iterable[Site]) -> bool:
        """Whether the panel is full; or has half the sites, and none is still at its first task.

        The fast sites alone may reach a goal that the model has not. The slowest may never count at all.
        """
        if len(self._latest) >= PANEL:
            return True
        training = list(islice((site for site in sites if site.examples), 2 * PANEL))
        is_awaited = (site.turns == 1 and site.seconds is None and not site.missed for site in training)
        return 2 * len(self._latest) >= len(training) and not any(is_awaited)

    def end_round(self, quarantined: Iterable[str]) -> dict[str, float]:
        """The score, and the round's mean training loss, as far as they are known."""
        for site_id in quarantined:  # their counts would only grow stale
            self._latest.pop(site_id, None)
        scores = {}
        if rows := sum(rows for rows, _ in self._latest.values()):
            scores[self._score] = sum(correct for _, correct in self._latest.values()) / rows
        if examples := sum(count for _, count in self._losses):
            scores["loss"] = sum(loss * (count / examples) for loss, count in self._losses)
        self._losses = []
        return scores
