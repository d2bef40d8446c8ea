"""The results of a comparison, gathered over its seeds."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from fedcore.defaults import FEWEST_IN_A_SUM, PUBLICLY_ENCODED, split_data
from fedcore.text import duration, listing, plural, size

SCORE_NAMES = {"accuracy": "accuracy", "r2": "R2", "c_index": "C-index"}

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


class Measure(NamedTuple):
    key: str
    heading: str
    show: Callable[[float], str] = "{:.3f}".format
    with_deviation: bool = True
    in_brief: bool = True  # a terminal has no room for all


SCORES = [
    Measure("accuracy", "accuracy"),
    *(Measure(key, key, in_brief=False) for key in ("precision", "recall", "auc")),
    *(Measure(key, key) for key in ("f1", "attack_f1", "r2", "rmse", "c_index", "attack_success_rate")),
    Measure("site_mean", "mean over sites", in_brief=False),
    Measure("worst_decile", "worst tenth", in_brief=False),
    Measure("accuracy_variance", "variance over sites", "{:.4f}".format, False, in_brief=False),
    Measure("participation", "even turns", "{:.2f}".format, False, in_brief=False),
]
COSTS = [
    Measure("epsilon", "epsilon", "{:.3g}".format, False),
    Measure("rounds_to_goal", "rounds to goal", "{:,.0f}".format, in_brief=False),
    Measure("time_to_goal", "to goal", duration),
    Measure("bytes_to_goal", "bytes to goal", size),
    Measure("virtual_seconds", "virtual time", duration),
]
WORK = [
    Measure("seconds", "time", duration, False),
    Measure("round_seconds", "per round", duration, False),
    Measure("updates", "updates", "{:,.0f}".format, False),
    Measure("rejected", "rejected", "{:,.0f}".format, False),
    Measure("bytes_up", "up", size, False),
    Measure("bytes_down", "down", size, False),
]
MEASURES = [*SCORES, *COSTS, *WORK]
BRIEF = [measure for measure in MEASURES if measure.in_brief]


def results_rows(
    summaries: Sequence[Summary], names: Sequence[str], measures: Sequence[Measure] = BRIEF
) -> list[list[str]]:
    """A column that no run has a figure for is left out, unless it is about a goal that was set."""
    has_goal = any(summary["job"]["goal"] for summary in summaries)
    shown = [m for m in measures if any(s.get(m.key) for s in summaries) or (has_goal and "goal" in m.key)]
    if measures is BRIEF and any(summary.get("personal") for summary in summaries):
        shown[1:1] = [
            m
            for m in SCORES
            if m.key in ("site_mean", "worst_decile") and any(s.get(m.key) for s in summaries)
        ]
    rows = [[*names, *(measure.heading for measure in shown)]]
    for values, runs in over_seeds(summaries, names).items():
        settings = ["none" if value is None else str(value) for value in values]
        rows.append([*settings, *(_cell(runs, measure) for measure in shown)])
    return rows


def _cell(runs: Sequence[Summary], measure: Measure) -> str:
    """A mean of only some runs, such as those that reached the goal, says of how many."""
    if not (found := spread(runs, measure.key)):
        return "-"
    text = measure.show(found.mean)
    if measure.with_deviation and found.deviation is not None:
        text += f" \N{PLUS-MINUS SIGN} {measure.show(found.deviation)}"
    return text + (f" ({found.runs} of {len(runs)})" if found.runs < len(runs) else "")


COMPARED = {"local_only": "local only", "global": "global", "personal": "personal"}


def compared_sites(summary: Summary) -> dict[str, dict[str, float]]:
    """Each site that also trained alone, with its scores. The last is of the model that it ends with."""
    sites = summary.get("per_client", {}).items()
    return {site: {k: own[k] for k in COMPARED if k in own} for site, own in sites if "local_only" in own}


def describe_benefit(summary: Summary) -> list[str]:
    lines = []
    if sites := compared_sites(summary):
        means = [
            f"{name} {statistics.fmean(values):.3f}"
            for key, name in COMPARED.items()
            if (values := [own[key] for own in sites.values() if key in own])
        ]
        gains = [[*own.values()][-1] - own["local_only"] for own in sites.values()]
        better, worse = sum(gain > 0 for gain in gains), sum(gain < 0 for gain in gains)
        lines.append(
            f"Mean {SCORE_NAMES[summary['score']]} over {plural(len(sites), 'site')}: {', '.join(means)}. "
            f"Against training alone, {better} did better, {worse} worse and {gains.count(0)} the same."
        )
    clusters: dict[int, list[str]] = {}
    for site, own in summary.get("per_client", {}).items():
        if "cluster" in own:
            clusters.setdefault(own["cluster"], []).append(site)
    if clusters:
        groups = "; ".join(listing(members) for members in list(clusters.values())[:8]) + "; ..." * (
            len(clusters) > 8
        )
        lines.append(
            f"{len(clusters)} clusters: {groups}." if len(clusters) > 1 else "The sites form one cluster."
        )
    return lines


def describe_parties(summary: Summary) -> list[str]:
    parties, name = summary.get("per_client", {}), SCORE_NAMES[summary.get("score", "accuracy")]
    shares = [
        f"{party} {own['contribution']:+.3f}" for party, own in parties.items() if "contribution" in own
    ]
    if len(shares) < 2:
        return []
    lines = []
    if (alone := summary.get("local_only")) is not None:
        lines.append(f"With its own columns only, the label holder reaches {name} {alone:.3f}.")
    return [*lines, f"What each party's columns add to the {name}: {', '.join(shares)}."]


def describe_privacy(summary: Summary) -> list[str]:
    """The guarantee in words, with whatever it does not cover."""
    job, lines = summary["job"], []
    if privacy := summary.get("privacy"):
        unit = "row" if summary["privacy_unit"] == "record" else "site"
        whom = "all but the server" if privacy["trusts_server"] else "everybody"
        epsilon = math.ceil(summary["epsilon"] * 1000 - 1e-6) / 1000
        lines.append(
            f"Each {unit} is hidden from {whom}, with epsilon {epsilon:g} and delta {summary['delta']:g}."
        )
        if summary["virtual_seconds"] is not None:
            lines.append(
                "That is for real sites. Here the test scores are exact, and the seed gives the noise."
            )
        elif privacy["exact_scores"]:
            lines.append("That is for real sites. In this experiment the test scores are exact.")
        elif summary[summary["score"]] is not None:
            lines.append("The test score has noise in it. Each site has printed its own exactly.")
        elif job["model"] != "external":
            lines.append("Scores are withheld. Each site has printed its own.")
        if summary.get("classes") and not (job["public"] or split_data(job["data"])[0] in PUBLICLY_ENCODED):
            found = f"The private survey found {len(summary['classes'])} classes."
            lines.append(f"{found} Rows of any other are left out, also of the scores.")
    if job.get("secure_aggregation"):
        lines.append(
            f"The server saw updates only in sums over {job['quorum'] or FEWEST_IN_A_SUM} or more sites."
        )
    return lines
