"""Each site's question: did joining help us?"""

import numpy as np

from fedcore.report import canvas
from fedcore.report.canvas import BLUE, GREY, ORANGE, Picture
from fedcore.report.page import Section, Table
from fedcore.report.record import Record
from fedcore.results import COMPARED, SCORE_NAMES, compared_sites, describe_benefit

MOST_ROWS = 30
MOST_LISTED = 200
LOOKS = {"local_only": ("s", GREY, -0.2), "global": ("D", ORANGE, 0.0), "personal": ("o", BLUE, 0.2)}


def benefit_section(run: Record) -> Section:
    sites = compared_sites(run.summary)
    parts = [_picture(run, sites) if sites else None, _table(run, sites)]
    return Section("Did joining help?", describe_benefit(run.summary), parts)


def _picture(run: Record, sites: dict[str, dict[str, float]]) -> Picture:
    name, keys = (
        f"test {SCORE_NAMES[run.score]}",
        [k for k in COMPARED if any(k in own for own in sites.values())],
    )
    columns = {key: np.array([own.get(key, np.nan) for own in sites.values()]).clip(min=-1) for key in keys}
    handles = []
    if len(sites) <= MOST_ROWS:
        figure, (axes,) = canvas.panels(height=1.3 + 0.3 * len(sites))
        for key, scores in columns.items():
            marker, colour, shift = LOOKS[key]
            handles += axes.plot(scores, np.arange(len(sites)) + shift, marker, color=colour, markersize=5)
        for row in range(0, len(sites), 2):
            axes.axhspan(row - 0.5, row + 0.5, color="#f2f5f8", zorder=0)
        canvas.name_rows(axes, list(sites))
        axes.set_xlabel(name)
        axes.grid(axis="x")
        caption = "Each site's models, on its own test rows."
    else:
        figure, (axes,) = canvas.panels(height=3.2)
        for key, scores in columns.items():
            handles += axes.plot(np.linspace(0, 100, len(scores)), np.sort(scores), color=LOOKS[key][1])
        axes.set(xlabel="percentile of the sites", ylabel=name, xlim=(0, 100))
        axes.grid(axis="y")
        caption = "Each line has the sites from its worst to its best."
    canvas.legend(figure, handles, [COMPARED[key] for key in keys])
    return Picture(
        "benefit", "Alone and together", caption + " With few test rows, a small gap is chance.", figure
    )


def _table(run: Record, compared: dict[str, dict[str, float]]) -> Table | None:
    everyone = run.summary.get("per_client", {})
    if not (sites := list(compared) or [site for site, own in everyone.items() if "cluster" in own]):
        return None
    keys = [key for key in (*COMPARED, "cluster") if any(key in everyone[site] for site in sites)]
    rows = [["site", *(COMPARED.get(key, key) for key in keys), *["gain over local only"] * bool(compared)]]
    for site in sites[:MOST_LISTED]:
        own = everyone[site]
        cells = [format(own[key], "d" if key == "cluster" else ".3f") if key in own else "-" for key in keys]
        gain = [f"{[*compared[site].values()][-1] - own['local_only']:+.3f}"] if compared else []
        rows.append([site, *cells, *gain])
    caption = "This method has no whole global model. " * (bool(compared) and "global" not in keys)
    if len(rows) <= len(everyone):
        caption += f"These are {len(rows) - 1:,} of {len(everyone):,} sites."
    return Table("Each site's models", caption, rows)
