"""The server's say in the sites' learning rate: a factor that goes out with every task."""

import math
import statistics
from collections.abc import Mapping

from fedcore.aggregation.base import Update
from fedcore.aggregation.sums import RunningSum, length
from fedcore.errors import BadUpdate, Diverged
from fedcore.pieces import NonNegative, Slot, Stateful

UNSTABLE = 2.5  # times the loss that is to be expected
DOUBTFUL = 1.5  # enough, while no rate has worked yet: one that is just too high does lasting harm
FEWEST_VOTES = 3
BACK_OFF = 4
LOWEST_RATE = 1e-9
MEMORY = 0.9
LUCK = 2.5  # a rise of up to this factor comes from who happens to be in the cohort


class Modulation(Stateful):
    """The job's rate, as it is."""

    @property
    def rate(self) -> float:
        return 1.0

    def add(self, update: Update) -> None:
        """Sees each update before the aggregator does. Raise BadUpdate to keep it out of the model."""

    def diverged(self, site: str, rate: float, cohort: int) -> None:
        """Called for each update that raised Diverged. `cohort` is how many sites train at once."""

    def close(self, cohort: int) -> None:
        """Called before each aggregation. Raise Diverged to leave the model unchanged."""


MODULATIONS: Slot[Modulation] = Slot("modulation", base=Modulation)
MODULATIONS.register("steady")(Modulation)


@MODULATIONS.register("variance")
class Variance(Modulation):
    """Lowers the rate when the updates' variance or the loss rises (IFLF; the formula is ours).

    A mild rise lowers it for a round. Where most sites' training is unstable, their updates are dropped
    and it is lowered for good: no minority of sites can do that.
    """

    def __init__(self, *, strength: NonNegative = 1.0) -> None:
        self._strength = strength
        self._unstable: dict[str, bool] = {}
        self._start_window()

    def _start_window(self) -> None:
        self._sum: RunningSum | None = None
        self._squares: list[float] = []
        self._reports: list[Mapping[str, float]] = []
        self._is_spoilt = False

    @property
    def rate(self) -> float:
        return self.recall("ceiling", 1) / (1 + self._strength * self.recall("excess", 0))

    def add(self, update: Update) -> None:
        if self._is_outdated(update.rate):
            raise BadUpdate("it was trained at a learning rate that has since proved too high")
        metrics = update.metrics
        # A first batch may be lucky, so what other batches have cost counts too.
        expected = max(metrics.get("first_loss", 0), self.recall("untrained", 0), self.recall("peak_loss", 0))
        if metrics.get("loss", 0) > UNSTABLE * expected > 0:
            raise Diverged(f"its loss rose to {metrics['loss']:.3g} as it trained")
        is_searching = "ceiling" in self.state and "untrained" not in self.state
        limit = DOUBTFUL if is_searching else UNSTABLE
        self._unstable[update.site] = metrics.get("peak_loss", 0) > limit * expected > 0
        self._sum = self._sum or RunningSum(update.delta)
        self._sum.add(update.delta, 1)
        self._squares.append(length(update.delta) ** 2)
        self._reports.append(metrics)

    def diverged(self, site: str, rate: float, cohort: int) -> None:
        if not self._is_outdated(rate):
            self._unstable[site] = True
            self._vote(cohort)  # without a barrier, a window with no usable update never closes

    def close(self, cohort: int) -> None:
        if len(self._unstable) >= min(FEWEST_VOTES, cohort):
            self._vote(len(self._unstable))
            self._unstable.clear()
        is_spoilt = self._is_spoilt
        if self._sum and not is_spoilt:
            mean = self._sum.divided_by(len(self._squares))
            variance = statistics.fmean(self._squares) - length(mean) ** 2 if len(self._squares) > 1 else 0
            self._excess("peak_loss", self._median("peak_loss"))
            self.remember(
                excess=self._excess("variance", variance) + self._excess("loss", self._median("loss")),
                untrained=self.recall("untrained", self._median("first_loss")),
            )
        self._start_window()
        if is_spoilt:
            raise Diverged("most sites' training was unstable")

    def _vote(self, voters: int) -> None:
        if 2 * sum(self._unstable.values()) > voters:
            self.remember(ceiling=max(LOWEST_RATE, self.rate / BACK_OFF), excess=0)
            self._unstable.clear()
            self._is_spoilt = bool(self._squares)

    def _is_outdated(self, rate: float) -> bool:
        return rate > self.recall("ceiling", 1)

    def _median(self, metric: str) -> float:
        return statistics.median([report[metric] for report in self._reports if metric in report] or [0])

    def _excess(self, name: str, value: float) -> float:
        """How far a value is above its running geometric mean, which then takes it in."""
        if not 0 < value < math.inf:
            return 0.0
        baseline = self.recall(name, value)
        self.remember(**{name: baseline**MEMORY * value ** (1 - MEMORY)})
        return min(1.0, max(0.0, math.sqrt(value / baseline / LUCK) - 1))
