import torch
from torch import Tensor

from fedcore.layout import Tensors
from fedcore.messages import Validation
from fedcore.training.objectives.objective import FEWEST_ROWS, Objective, Scores
from fedcore.wire.frames import Specs, TensorSpec

TIME_BINS = 32  # few, so that a bin says little about one patient
RISK_BINS = 200


class Survival(Objective):
    """Cox's model. A label is a time and whether the event happened; an output is a log hazard."""

    score = "c_index"

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The partial likelihood within the batch, with Breslow's rule for ties."""
        times, order = labels[:, 0].neg().sort()
        risks, events = outputs[order, 0], labels[order, 1]
        at_risk = risks.logcumsumexp(0)[torch.searchsorted(times, times, right=True) - 1]
        return ((at_risk - risks) * events).mean()

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs[:, 0].double().exp()

    def validation(self, outputs: Tensor, labels: Tensor) -> Validation:
        """Only pairs within the site can be compared."""
        concordance = self.scores(self.sums(outputs, labels))["c_index"]
        return Validation(0, 0) if concordance is None else Validation(len(labels), len(labels) * concordance)

    def sums(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Rows counted by event, time and risk. Both kinds of bin are narrowest where most rows lie."""
        times = torch.special.ndtr((labels[:, 0].log1p() - self.target.center) / (1.5 * self.target.scale))
        risks = (8 * outputs[:, 0].nan_to_num()).asinh() / 11 + 0.5
        cells = (labels[:, 1].long() * TIME_BINS + _bin(times, TIME_BINS)) * RISK_BINS + _bin(
            risks, RISK_BINS
        )
        cells = cells[: None if len(cells) >= FEWEST_ROWS else 0]
        return {"counts": cells.bincount(minlength=2 * TIME_BINS * RISK_BINS).view(2, TIME_BINS, RISK_BINS)}

    @property
    def specs(self) -> Specs:
        return {"counts": TensorSpec("int64", (2, TIME_BINS, RISK_BINS))}

    def rows_in(self, sums: Tensors) -> float | None:
        return float(sums["counts"].double().sum()) if sums["counts"].min() >= 0 else None

    def scores(self, sums: Tensors) -> Scores:
        """Harrell's C. Within a bin of time, any row is as likely to have outlived an event as not."""
        censored, events = sums["counts"].double()
        everyone = censored + events
        outliving = everyone.flip(0).cumsum(0).flip(0) - everyone / 2
        selves = float(events.sum()) / 2  # each event has just been paired with half of itself, as a tie
        pairs = float(events.sum(dim=1) @ outliving.sum(dim=1)) - selves
        concordant = float((events * (outliving.cumsum(dim=1) - outliving / 2)).sum()) - selves / 2
        return {"c_index": concordant / pairs if pairs > 0 else None}


def _bin(position: Tensor, bins: int) -> Tensor:
    return (position * bins).clamp(0, bins - 1).long()
