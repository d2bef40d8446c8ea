"""The sites that can take a task, as a list and as columns."""

import math
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcore.selection.site import Site
from fedcore.text import natural_order

Floats = NDArray[np.float64]
Places = NDArray[np.int64]

UNKNOWN = math.nan
MEGABIT = 125_000


def _declared(name: str) -> Callable[[Site], float]:
    """A site may bring a resource up to date with each task's metrics."""
    return lambda site: site.metrics.get(name, site.resources.get(name, UNKNOWN))


COLUMNS: dict[str, Callable[[Site], float]] = {
    "examples": lambda site: max(1, site.examples),
    "turns": lambda site: site.turns,
    "updates": lambda site: site.updates,
    "rejected": lambda site: site.rejected,
    "last_round": lambda site: site.last_round,
    "shares_rows": lambda site: site.shares_rows,
    "trust": lambda site: site.trust,
    "loss": lambda site: site.metrics.get("loss", UNKNOWN),
    "loss_rms": lambda site: site.metrics.get("loss_rms", site.metrics.get("loss", UNKNOWN)),
    "score": lambda site: UNKNOWN if site.score is None else site.score,
    "compute": lambda site: UNKNOWN if (seconds := site.compute_seconds) is None else seconds,
    "transfer": lambda site: UNKNOWN if site.seconds is None else site.transfer_seconds,
    **{name: _declared(name) for name in ("speed", "bandwidth", "memory", "battery", "cost")},
}
_PLACES = {name: place for place, name in enumerate(COLUMNS)}


class Candidates(Sequence[Site]):
    """Always in order of id, so that no draw depends on who answered first.

    A selector reads it in place: drawing a few from many costs no more than drawing them from few, and
    ranking them all takes a few passes over arrays.
    """

    def __init__(self) -> None:
        self._keys: list[tuple[bool, int, str]] = []
        self._sites: list[Site] = []
        self._numbers = array("q")
        self._table = np.empty((len(COLUMNS), 0))
        self._changed: dict[int, Site] = {}
        self.ids: set[str] = set()
        self.round = 1  # that is about to be trained
        self.epochs, self.model_bytes = 1, 0

    def __len__(self) -> int:
        return len(self._sites)

    def __getitem__(self, index: Any) -> Any:
        return self._sites[index]

    def __iter__(self) -> Iterator[Site]:
        return iter(self._sites)

    def add(self, site: Site) -> None:
        """Also call it when a free site's record has changed."""
        self._changed[site.number] = site
        if site.id not in self.ids:
            self.ids.add(site.id)
            place = bisect_left(self._keys, key := natural_order(site.id))
            self._keys.insert(place, key)
            self._sites.insert(place, site)
            self._numbers.insert(place, site.number)

    def discard(self, site_id: str) -> None:
        if site_id in self.ids:
            self.ids.remove(site_id)
            place = bisect_left(self._keys, natural_order(site_id))
            del self._keys[place], self._sites[place], self._numbers[place]

    def at(self, places: Places | Sequence[int]) -> list[Site]:
        return [self._sites[place] for place in np.asarray(places).tolist()]

    def among(self, ids: Iterable[str]) -> list[Site]:
        """Those of these sites that are still free, in order."""
        return [
            self._sites[bisect_left(self._keys, key)]
            for key in sorted(map(natural_order, self.ids & set(ids)))
        ]

    @property
    def numbers(self) -> Places:
        return np.array(self._numbers, np.int64)

    def column(self, name: str) -> Floats:
        """One of COLUMNS, with NaN where it is unknown."""
        if self._changed:
            if (needed := max(self._changed) + 1) > self._table.shape[1]:
                self._table = np.pad(self._table, ((0, 0), (0, needed)))
            rows = [[read(site) for site in self._changed.values()] for read in COLUMNS.values()]
            # Sites report some of these, and a square of one must stay finite.
            self._table[:, list(self._changed)] = np.clip(rows, 0, 1e30)
            self._changed = {}
        values: Floats = self._table[_PLACES[name]].take(self.numbers)
        return values

    def compute_seconds(self) -> Floats:
        """For a whole task: as measured, or else as declared, or else at the others' median speed."""
        rows = self.column("examples") * self.epochs
        known = filled(self.column("compute"), rows / self.column("speed").clip(min=1e-9))
        return filled(known, rows * median_of(known / rows, 1e-4))

    def transfer_seconds(self) -> Floats:
        """Of the model, down and up."""
        declared = 2 * self.model_bytes / MEGABIT / self.column("bandwidth").clip(min=1e-9)
        known = filled(self.column("transfer"), declared)
        return filled(known, median_of(known, 0))

    def seconds(self) -> Floats:
        return (self.compute_seconds() + self.transfer_seconds()).clip(min=1e-9)


def filled(values: Floats, otherwise: Floats | float) -> Floats:
    return np.where(np.isnan(values), otherwise, values)


def median_of(values: Floats, otherwise: float) -> float:
    """Of the known ones."""
    known = values[~np.isnan(values)]
    return float(np.median(known)) if len(known) else otherwise
