"""The results of a comparison, gathered over its seeds."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

SCORES_SHOWN = ("accuracy", "f1", "attack_f1", "r2", "rmse", "c_index", "attack_success_rate")
MEASURES = (
    *SCORES_SHOWN,
    "auc",
    "time_to_goal",
    "bytes_to_goal",
    "virtual_seconds",
    "bytes_up",
    "bytes_down",
)

Summary = Mapping[str, Any]


class Spread(NamedTuple):
    """Of the runs that have a value. The deviation is the sample's, and None for one run."""

    mean: float
    deviation: float | None
    runs: int


def over_seeds(summaries: Sequence[Summary], varied: Sequence[str]) -> dict[tuple[Any, ...], list[Summary]]:
    """The runs that differ only in their seed, by the values of the other options that vary."""
    groups: dict[tuple[Any, ...], list[Summary]] = {}
    for summary in summaries:
        settings = tuple(summary["job"][name] for name in varied if name != "seed")
        groups.setdefault(settings, []).append(summary)
    return groups


def spread(runs: Sequence[Summary], key: str) -> Spread | None:
    values = [run[key] for run in runs if run.get(key) is not None]
    if not values:
        return None
    return Spread(
        statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None, len(values)
    )
