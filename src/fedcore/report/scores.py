"""Figures of the final scores, on test rows."""

from typing import Any

import numpy as np

from fedcore.report import canvas
from fedcore.report.canvas import BLUE, GREY, RED, Picture
from fedcore.report.record import Floats, Record
from fedcore.results import SCORE_NAMES

MOST_CLASSES = 64
MOST_COUNTS_WRITTEN = 15
MOST_SITES = 30


def _commonest(run: Record) -> tuple[Floats, Any, list[str], str]:
    """The confusion matrix; the classes to show, by number and name; and a remark if they are not all."""
    confusion = np.array(run.summary["confusion"], np.float64)
    shown = np.sort(np.argsort(-confusion.sum(axis=1), kind="stable")[:MOST_CLASSES])
    remark = f" These are the {len(shown)} commonest of {len(confusion)} classes." * (
        len(shown) < len(confusion)
    )
    return confusion, shown, [run.summary["classes"][number] for number in shown], remark


def per_class(run: Record) -> Picture | None:
    if "confusion" not in run.summary:
        return None
    confusion, shown, names, remark = _commonest(run)
    hits, actual, predicted = confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)
    figure, (axes,) = canvas.panels(height=3.2)
    wholes, bars = {"precision": predicted, "recall": actual, "F1": (actual + predicted) / 2}, []
    for place, whole in enumerate(wholes.values()):
        # One stepped line for each score is many times quicker to draw than a bar for each class.
        edges = (np.arange(len(shown))[:, None] + 0.27 * (place - np.array([1.5, 0.5]))).ravel()
        heights = np.column_stack([(hits / whole.clip(min=0.5))[shown], np.zeros(len(shown))]).ravel()[:-1]
        bars.append(axes.stairs(heights, edges, fill=True))
    axes.set(ylim=(0, 1), xlim=(-0.6, len(shown) - 0.4))
    axes.grid(axis="y")
    canvas.name_columns(axes, names)
    canvas.legend(figure, bars, list(wholes))
    caption = (
        "Precision is the share of a class's predictions that are right; recall, of its rows that are found."
    )
    if lacking := int((actual[shown] == 0).sum()):
        caption += f" {lacking} of the classes had no test row."
    return Picture("classes", "Precision, recall and F1", caption + remark, figure)


def confusion_matrix(run: Record) -> Picture | None:
    if "confusion" not in run.summary:
        return None
    confusion, shown, names, remark = _commonest(run)
    counts = confusion[np.ix_(shown, shown)]
    shares = counts / confusion.sum(axis=1)[shown, None].clip(min=1)
    figure, (axes,) = canvas.panels(height=min(8.0, 2.4 + 0.25 * len(shown)))
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    for true, said in np.argwhere(counts) if len(shown) <= MOST_COUNTS_WRITTEN else ():
        colour = "white" if shares[true, said] > 0.55 else "black"
        axes.text(
            said,
            true,
            f"{counts[true, said]:,.0f}",
            ha="center",
            va="center",
            color=colour,
            size=8,
            in_layout=False,
        )
    canvas.name_columns(axes, names, room=36)
    canvas.name_rows(axes, names)
    axes.tick_params(axis="y", labelsize=9 if len(shown) <= 40 else 6.5)
    axes.set(xlabel="predicted", ylabel="true")
    figure.colorbar(image, axes.inset_axes((1.03, 0, 0.04, 1)), label="share of the true class")
    return Picture("confusion", "Confusion matrix", "Test rows of all sites together." + remark, figure)


def site_scores(run: Record) -> dict[str, float]:
    """Worst first."""
    known = {
        s: own[run.score]
        for s, own in run.summary.get("per_client", {}).items()
        if own.get(run.score) is not None
    }
    return dict(sorted(known.items(), key=lambda pair: pair[1]))


def per_site(run: Record) -> Picture | None:
    if not (scores := site_scores(run)):
        return None
    name, values = f"test {SCORE_NAMES[run.score]}", np.array(list(scores.values()))
    attackers, drawn = set(run.summary.get("attackers", ())), values.clip(min=-1)
    if len(scores) <= MOST_SITES:
        figure, (axes,) = canvas.panels(height=0.9 + 0.22 * len(scores))
        axes.barh(
            range(len(scores)),
            drawn,
            color=[RED if site in attackers else BLUE for site in scores],
            height=0.7,
        )
        axes.set_xlim(min(0, drawn.min()), 1)
        axes.grid(axis="x")
        canvas.name_rows(axes, [site + " (attacker)" * (site in attackers) for site in scores])
    else:
        figure, (axes, sizes) = canvas.panels(2, 2.8)
        axes.stairs(*np.histogram(drawn, 25, (min(0, drawn.min()), 1)), fill=True)
        axes.set_ylabel("sites")
        rows = [max(1, run.summary["per_client"][site]["examples"]) for site in scores]
        sizes.plot(
            rows, drawn, ".", alpha=max(0.05, min(0.7, 200 / len(rows))), markeredgewidth=0, rasterized=True
        )
        sizes.set(xscale="log", xlabel="the site's training rows", ylabel=name)
        sizes.xaxis.set_major_formatter("{x:,.0f}")
        sizes.xaxis.set_minor_formatter("{x:,.0f}" if max(rows) < 10 * min(rows) else "")
    if run.summary[run.score] is not None:
        axes.axvline(
            max(-1, run.summary[run.score]),
            color=GREY if len(scores) > MOST_SITES else "black",
            linestyle=":",
        )
    axes.set_xlabel(name)
    caption = (
        f"The variance over {len(values):,} sites is {values.var():.4f}, and the worst tenth score "
        f"{values[: -(-len(values) // 10)].mean():.3f}. The dotted line is all test rows together. "
        "A site with few test rows has a noisy score."
    )
    return Picture("sites", "Scores by site", caption, figure)
