"""The report of several runs: a table, and curves with a band over the seeds."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
from matplotlib.axes import Axes

from fedcore.errors import Refused
from fedcore.report import canvas
from fedcore.report.canvas import BLUE, COLOURS, Picture
from fedcore.report.page import Listing, Page, Section, Table, write_page
from fedcore.report.record import Floats, Record
from fedcore.report.single import data_name
from fedcore.results import COSTS, SCORE_NAMES, SCORES, WORK, results_rows
from fedcore.text import plural

MOST_CURVES = 2 * len(COLOURS)
MOST_SETS = 12
POINTS = 200
# Where options differ only because another does, these name the runs first.
TELLING = (
    "data",
    "target",
    "method",
    "mode",
    "aggregator",
    "selector",
    "attack",
    "model",
    "partition",
    "clients",
)

Settings = dict[str, list[Record]]  # the runs of each, by its name


def write_comparison(folders: Sequence[Path], path: Path) -> Path:
    runs = [Record.read(folder, only_rounds=True) for folder in folders]
    for folder, run in zip(folders, runs, strict=True):
        if not run.summary:
            raise Refused(f"The run in {folder} has not finished. Leave it out, or report on it alone.")
        run.summary["job"] = {
            key: tuple(v) if isinstance(v, list) else v for key, v in run.summary["job"].items()
        }
        run.summary["job"]["clock"] = "virtual" if run.is_simulated else "real"
    return write_page(path, lambda: _page(runs))


def _distinguishing(jobs: Sequence[dict[str, Any]]) -> list[str]:
    """Options that are enough to tell the settings apart."""
    names: list[str] = []
    for name in dict.fromkeys([*TELLING, *(key for job in jobs for key in job)]):
        apart = [
            len({tuple(job.get(key) for key in keys) for job in jobs}) for keys in (names, [*names, name])
        ]
        if name not in ("seed", "report", "tensorboard") and apart[1] > apart[0]:
            names.append(name)
    return names or ["mode"]


def _page(runs: list[Record]) -> Page:
    names = _distinguishing([run.summary["job"] for run in runs])
    by_set: dict[tuple[str, str], Settings] = {}
    for run in runs:
        job = run.summary["job"]
        job |= {name: job.get(name) for name in names}
        name = ", ".join(_named(key, job[key]) for key in names if key != "data") or data_name(job["data"])
        by_set.setdefault((job["data"], run.score), {}).setdefault(name, []).append(run)
    tables = [
        Table(title, "", results_rows([run.summary for run in runs], names, measures), len(names))
        for title, measures in {"Test scores": SCORES, "Speed": COSTS, "Work and traffic": WORK}.items()
    ]
    shown = [table for table in tables if len(table.rows[0]) > len(names)]
    sections = [
        Section("Results", ["Each figure is the mean over the seeds, and their standard deviation."], shown)
    ]
    for number, ((data, score), settings) in enumerate(list(by_set.items())[:MOST_SETS], start=1):
        title, suffix = (data_name(data), f"-{number}") if len(by_set) > 1 else ("Curves", "")
        sections.append(Section(title, [], list(_pictures(settings, score, suffix))))
    common = {
        key: value for key, value in runs[0].job.items() if all(run.job.get(key) == value for run in runs)
    }
    job = Listing(
        "What all runs have in common. Each run's folder has its own job and report.", tomli_w.dumps(common)
    )
    subtitle = f"{plural(len(runs), 'run')} of {plural(len(tables[0].rows) - 1, 'setting')}."
    return Page(f"Comparison by {', '.join(names)}", subtitle, [*sections, Section("Job", [], [job])])


def _named(option: str, value: object) -> str:
    return (
        str(value)
        if value is not None and option in TELLING[:7]
        else f"{option} {'none' if value is None else value}"
    )


def _pictures(settings: Settings, score: str, suffix: str) -> Iterator[Picture]:
    finals = {
        name: [run.summary[score] for run in runs if run.summary[score] is not None]
        for name, runs in settings.items()
    }
    best = set(sorted(settings, key=lambda name: -np.mean(finals[name] or [0]))[:MOST_CURVES])
    shown = {name: runs for name, runs in settings.items() if name in best}
    remark = f" These are the best {len(shown)} of {len(settings)} settings." * (len(shown) < len(settings))
    clocks = " or ".join(sorted({run.clock for runs in shown.values() for run in runs}))
    figure, axes = canvas.progress_panels(f"validation {SCORE_NAMES[score]}", clocks, 3.4 + 0.1 * len(shown))
    handles = []
    for number, runs in enumerate(shown.values()):
        style = {"color": COLOURS[number % len(COLOURS)], "linestyle": "-" if number < len(COLOURS) else "--"}
        scores = [run.column("round", score).clip(min=-1) for run in runs]
        for own, field in zip(axes, ("round", "time", None), strict=True):
            line = _curve(
                own, [run.column("round", field) if field else run.traffic for run in runs], scores, style
            )
        handles.append(line)
    canvas.legend(figure, handles, list(shown), longest=70)
    caption = "A line is the mean over the seeds, and its band reaches from the worst seed to the best."
    yield Picture(f"convergence{suffix}", "Convergence", caption + remark, figure)
    if any(finals.values()):
        figure, (dots,) = canvas.panels(height=0.9 + 0.26 * len(shown))
        for row, name in enumerate(shown):
            dots.plot(finals[name], [row] * len(finals[name]), "o", color=BLUE, alpha=0.4, markeredgewidth=0)
            dots.plot(
                np.mean(finals[name] or [np.nan]), row, "|", color="black", markersize=14, markeredgewidth=2
            )
        canvas.name_rows(dots, list(shown), longest=60)
        dots.set_xlabel(f"test {SCORE_NAMES[score]}")
        dots.grid()
        yield Picture(
            f"final{suffix}", "Final scores", "A dot for each seed, and a stroke for their mean.", figure
        )


def _curve(axes: Axes, alongs: list[Floats], scores: list[Floats], style: dict[str, Any]) -> object:
    """A seed that ends sooner keeps its last score."""
    known = [
        (x[np.isfinite(y)], y[np.isfinite(y)])
        for x, y in zip(alongs, scores, strict=True)
        if np.isfinite(y).any()
    ]
    if not known:
        return axes.plot([], [], **style)[0]
    points = np.linspace(np.mean([x[0] for x, _ in known]), np.mean([x[-1] for x, _ in known]), POINTS)
    curves = np.array([np.interp(points, x, y) for x, y in known])
    axes.fill_between(
        points, curves.min(axis=0), curves.max(axis=0), color=style["color"], alpha=0.15, linewidth=0
    )
    return axes.plot(
        points, curves.mean(axis=0), linewidth=1.4, marker="." if len(known[0][0]) == 1 else None, **style
    )[0]
