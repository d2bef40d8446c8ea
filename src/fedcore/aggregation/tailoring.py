"""What the rules share that keep a model for each site, or for each group of sites."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from fedcore.aggregation.base import Aggregate, Overview, Update
from fedcore.aggregation.cache import require_room
from fedcore.aggregation.mean import Deferring
from fedcore.aggregation.sums import RunningSum
from fedcore.errors import Refused
from fedcore.layout import Weights
from fedcore.text import natural_order

MOST_SITES = 5000  # all pairs are compared


def mean_of(vectors: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    total = RunningSum(vectors[0])
    for vector, weight in zip(vectors, weights, strict=True):
        total.add(vector, weight)
    return total.divided_by(sum(weights))


class Tailoring(Deferring):
    """Models are kept by a key. The global model is their mean by rows, from which a new site starts."""

    tailors = keeps_sites = True
    copies = 1  # of the model, for each site

    def attach(self, overview: Overview) -> None:
        super().attach(overview)
        require_room(overview, self.copies)
        if overview.job.clients > MOST_SITES:
            raise Refused(
                f"This method compares all pairs of sites, so it takes up to {MOST_SITES:,} --clients."
            )

    def under(self, kind: str) -> dict[str, Tensor]:
        """In the order of their keys, which a restart does not change."""
        found = (name.partition("/")[2] for name in self.state if name.startswith(kind + "/"))
        return {key: self.state[f"{kind}/{key}"] for key in sorted(found)}

    def clusters(self) -> Mapping[str, int]:
        groups, numbers = self.under("group"), dict[int, int]()
        return {
            s: numbers.setdefault(int(groups[s]), len(numbers) + 1) for s in sorted(groups, key=natural_order)
        }

    def kept(self, key: object) -> Weights:
        return Weights(
            self.state[f"weights/{key}"], self.state[f"statistics/{key}"], self.overview.model.counters
        )

    def keep(self, key: object, weights: Tensor, statistics: Tensor) -> None:
        self.state |= {f"weights/{key}": weights, f"statistics/{key}": statistics.clone()}

    def in_order(self) -> list[Update]:
        return sorted(self.held, key=lambda update: update.site)

    def towards_mean(self, rows: Mapping[str, float]) -> Aggregate:
        """`rows` are by key."""
        for update in self.held:
            self.fold(replace(update, delta=update.delta[:0]), update.examples)
        models = [self.kept(key) for key in rows]
        weights, statistics = (
            mean_of([model[part] for model in models], [*rows.values()]) for part in (0, 1)
        )
        return replace(super().result(), delta=weights.sub_(self.overview.weights), statistics=statistics)

    def towards_sites(self) -> Aggregate:
        return self.towards_mean({site: self.overview.rows.get(site, 1) for site in self.under("weights")})
