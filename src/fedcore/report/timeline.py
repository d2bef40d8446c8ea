"""Who trained when."""

from collections import defaultdict

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from fedcore.report import canvas
from fedcore.report.canvas import BLUE, ORANGE, RED, Picture
from fedcore.report.record import Event, Record
from fedcore.text import natural_order

MOST_SITES = 30
MOST_SHAPES = 500  # beyond this the bars become a bitmap, or the page would grow with the run
AGES = LinearSegmentedColormap.from_list("ages", ["#7fb8dc", BLUE, "#1b0c41"])
TROUBLE = {"rejected": ("x", RED), "overdue": ("v", "#222222"), "quarantined": ("s", RED)}


def timeline(run: Record) -> Picture | None:
    by_site: dict[str, list[Event]] = defaultdict(list)
    for kind in ("update", "late", *TROUBLE):
        for event in run.events[kind]:
            by_site[event["site"]].append(event)
    if not by_site:
        return None
    sites = _chosen(by_site)
    figure, (axes,) = canvas.panels(height=1.3 + 0.17 * max(len(sites), 4))
    shown = defaultdict(list)
    for row, site in enumerate(sites):
        for event in by_site[site]:
            end = event["began"] + event["seconds"] if "began" in event else event["time"]
            shown[event["event"]].append((row, event.get("began", end), end, event.get("staleness", 0)))
    oldest = max((span[3] for span in shown["update"]), default=0)
    counted = _bars(shown["update"], cmap=AGES, norm=Normalize(0, max(oldest, 1)))
    counted.set_array([span[3] for span in shown["update"]])
    axes.add_collection(counted)
    keys: dict[str, object] = {"counted": Patch(color=AGES(0))}
    for kind, name, colour in (("late", "too late", ORANGE), ("rejected", "", "#f3c4a0")):
        if shown[kind]:
            axes.add_collection(_bars(shown[kind], facecolors=colour))
            keys |= {name: Patch(color=colour)} if name else {}
    for kind, (shape, colour) in TROUBLE.items():
        if shown[kind]:
            rows, _, ends, _ = np.array(shown[kind]).T
            axes.plot(ends, rows, shape, color=colour, markersize=4, rasterized=len(rows) > MOST_SHAPES)
            keys["no answer" if kind == "overdue" else kind] = Line2D(
                [], [], marker=shape, color=colour, linestyle=""
            )
    if oldest:
        figure.colorbar(counted, label="staleness", pad=0.01, ticks=MaxNLocator(4, integer=True))
    axes.set_xlim(0, max(span[2] for spans in shown.values() for span in spans) * 1.01 or 1)
    axes.set(xlabel=run.clock, ylabel="site")
    canvas.name_rows(axes, sites)
    canvas.legend(figure, list(keys.values()), list(keys))
    caption = "Each bar is a task, from when it went out to its answer."
    if len(sites) < len(by_site):
        caption += (
            f" Of the {len(by_site):,} sites that trained, these are "
            + "the most often rejected or quarantined, and " * bool(shown["rejected"] or shown["quarantined"])
            + "a sample from the busiest to the least busy."
        )
    return Picture("timeline", "Who trained when", caption, figure)


def _chosen(by_site: dict[str, list[Event]]) -> list[str]:
    if len(by_site) <= MOST_SITES:
        return sorted(by_site, key=natural_order)
    rejections = {
        site: sum(e["event"] in ("rejected", "quarantined") for e in events)
        for site, events in by_site.items()
    }
    worst = sorted(filter(rejections.get, by_site), key=lambda site: -rejections[site])[: MOST_SITES // 3]
    others = sorted(by_site.keys() - set(worst), key=lambda site: (-len(by_site[site]), natural_order(site)))
    return worst + [others[int(place)] for place in np.linspace(0, len(others) - 1, MOST_SITES - len(worst))]


def _bars(spans: list[tuple[int, float, float, int]], **style: object) -> PolyCollection:
    rows, starts, ends, _ = np.array(spans).reshape(-1, 4).T
    corners = [(starts, rows - 0.35), (ends, rows - 0.35), (ends, rows + 0.35), (starts, rows + 0.35)]
    # An edge of the bar's own colour keeps a very short task visible.
    options = {"edgecolors": "face", "linewidths": 0.3, "rasterized": len(spans) > MOST_SHAPES, **style}
    return PolyCollection(np.transpose(corners, (2, 0, 1)), **options)  # type: ignore[arg-type]
