"""Figures of how training went."""

from collections import Counter, defaultdict

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from fedcore.report import canvas
from fedcore.report.canvas import BLUE, COLOURS, GREY, RED, Picture
from fedcore.report.record import Floats, Record
from fedcore.results import SCORE_NAMES
from fedcore.text import natural_order, size

MOST_POINTS = 100  # along a line of weights; a longer run is averaged over stretches


def convergence(run: Record) -> Picture | None:
    has_score = np.isfinite(run.column("round", run.score)).any()
    values = run.column("round", run.score if has_score else "loss")
    if not np.isfinite(values).any():
        return None
    name = f"validation {SCORE_NAMES[run.score]}" if has_score else "training loss"
    figure, axes = canvas.progress_panels(name, run.clock)
    goal = run.job.get("goal") if has_score else None
    for own, along in zip(
        axes, (run.column("round", "round"), run.column("round", "time"), run.traffic), strict=True
    ):
        own.plot(along, values, marker=canvas.marker_for(len(values)))
        if goal:
            own.axhline(goal, color=GREY, linestyle=":")
    if has_score and np.nanmin(values) < -1 < np.nanmax(values):
        axes[0].set_ylim(-1, 1)
    caption = "The score is on rows that are held out for validation." if has_score else ""
    return Picture(
        "convergence", "Convergence", caption + " The dotted line is the goal." * bool(goal), figure
    )


def learning(run: Record) -> Picture | None:
    if not run.events["round"] or "dp" in run.job:  # no loss is told, and the rate is the job's
        return None
    figure, (loss, rate) = canvas.panels(2, 2.5)
    for axes, field, name in ((loss, "loss", "training loss"), (rate, "lr", "the sites' learning rate")):
        values = run.column("round", field)
        axes.plot(run.column("round", "round"), values, marker=canvas.marker_for(len(values)))
        axes.set_title(name)
        canvas.by_round(axes)
        known = values[np.isfinite(values)]
        if len(known) and known.min() > 0 and known.max() > 30 * np.median(known):
            axes.set_yscale("log")
            axes.minorticks_off()
        elif len(known) and known.min() >= 0:
            axes.set_ylim(0, 1.1 * known.max() or 1)
        axes.yaxis.set_major_formatter("{x:g}")
    caption = (
        f"The rate is the job's, after its decay and the modulation '{run.job.get('modulation', 'steady')}'."
    )
    return Picture("learning-rate", "Loss and learning rate", caption, figure)


def weights(run: Record) -> Picture | None:
    updates = [event for event in run.events["update"] if event["share"] is not None]
    if not updates:
        return None
    versions = np.array([event["version"] for event in updates])
    shares = np.array([event["share"] * event["discount"] for event in updates])
    rounds = np.searchsorted(run.column("round", "updates"), np.searchsorted(versions, versions, "right")) + 1
    stretch = -(-rounds.max() // MOST_POINTS)
    rounds = -(-rounds // stretch) * stretch
    by_site = defaultdict(list)
    for place, event in enumerate(updates):
        by_site[event["site"]].append(place)
    figure, (axes,) = canvas.panels(height=3.2)
    caption = "The weight of each update in its aggregation, after any discount for staleness."
    if len(by_site) <= len(COLOURS):
        names = sorted(by_site, key=natural_order)
        handles = [
            _band(axes, rounds[by_site[n]], shares[by_site[n]], c, 0)
            for n, c in zip(names, COLOURS, strict=False)
        ]
        attackers = run.summary.get("attackers", ())
        names = [name + " (attacker)" * (name in attackers) for name in names]
    else:
        attackers = set(run.summary.get("attackers", ()))
        attacks = np.array([event["site"] in attackers for event in updates])
        groups = [("honest sites" if attackers else "all sites", ~attacks, BLUE), ("attackers", attacks, RED)]
        names = [name for name, chosen, _ in groups if chosen.any()]
        handles = [
            _band(axes, rounds[chosen], shares[chosen], c, 0.2) for _, chosen, c in groups if chosen.any()
        ]
        caption += " The line is the median, and the band holds the middle 80%."
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    axes.set_ylabel("weight")
    canvas.by_round(axes)
    canvas.legend(figure, handles, names)
    return Picture("weights", "Each site's say", caption, figure)


def _band(axes: Axes, along: Floats, values: Floats, colour: str, opacity: float) -> object:
    points, starts = np.unique(along, return_index=True)
    parts = [np.sort(part) for part in np.split(values, starts[1:])]
    low, middle, high = (np.array([part[int(q * len(part))] for part in parts]) for q in (0.1, 0.5, 0.9))
    if opacity:
        axes.fill_between(points, low, high, color=colour, alpha=opacity, linewidth=0)
    return axes.plot(points, middle, color=colour, linewidth=1.2, marker=canvas.marker_for(len(points)))[0]


def communication(run: Record) -> Picture | None:
    if not np.isfinite(run.traffic).any():
        return None
    figure, (total, stale) = canvas.panels(2, 2.5)
    rounds = run.column("round", "round")
    for field, name, style in (("bytes_down", "to the sites", "-"), ("bytes_up", "to the server", "--")):
        total.plot(
            rounds, run.column("round", field), style, label=name, marker=canvas.marker_for(len(rounds))
        )
    total.set_title("traffic so far")
    total.set_ylim(bottom=0)
    total.legend(loc="upper left")
    canvas.by_round(total)
    canvas.in_bytes(total.yaxis)
    ages = Counter(event["staleness"] for event in run.events["update"])
    width = max(ages, default=0) // 40 + 1
    edges = np.arange(0, max(4, *ages, 0) + width + 1, width) - 0.5
    stale.stairs(np.histogram(list(ages), edges, weights=list(ages.values()))[0], edges, fill=True)
    stale.set(title="updates by staleness", xlabel="versions made while the site trained")
    stale.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    each = size(
        (run.traffic[-1] - run.traffic[0]) / (rounds[-1] - rounds[0]) if len(rounds) > 1 else run.traffic[0]
    )
    return Picture(
        "communication", "Communication", f"A round moves {each}, as encoded and before TLS.", figure
    )
