"""What all figures share."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import EngFormatter, MaxNLocator

from fedcore.text import printable

# Okabe and Ito's colours, which colour-blind readers can tell apart, and two more.
BLUE, RED, GREEN, ORANGE, GREY = "#0072b2", "#d55e00", "#009e73", "#e69f00", "#7a828c"
COLOURS = (BLUE, RED, GREEN, ORANGE, "#cc79a7", "#56b4e9", "#222222", "#b8ab10", GREY, "#6a3d9a")
WIDTH = 9.6
LONGEST_LABEL = 32

_STYLE: dict[Any, Any] = {
    "axes.edgecolor": "#9aa3ad",
    "axes.prop_cycle": f"cycler(color={COLOURS})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titley": 1.0,  # left to itself, matplotlib measures every label to place a title
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "font.size": 9,
    "grid.color": "#e6e9ed",
    "axes.axisbelow": True,
    "legend.frameon": False,
    "savefig.dpi": 120,
    "svg.fonttype": "none",
    "svg.hashsalt": "fedcore",
    "text.parse_math": False,  # a name with dollar signs is only a name
    "text.usetex": False,
}


class Picture(NamedTuple):
    name: str  # of its files
    title: str
    caption: str
    figure: Figure

    def render(self) -> dict[str, bytes]:
        """By file format."""
        png, svg = io.BytesIO(), io.BytesIO()
        ConstrainedLayoutEngine().execute(self.figure)  # once: it takes longer than the drawing
        self.figure.set_layout_engine(None)
        self.figure.savefig(png, format="png", pil_kwargs={"compress_level": 3}, metadata={"Software": None})
        self.figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
        return {"png": png.getvalue(), "svg": svg.getvalue()}


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def panels(columns: int = 1, height: float = 3.0, **options: Any) -> tuple[Figure, list[Axes]]:
    figure = Figure((WIDTH, height), layout="constrained")
    FigureCanvasAgg(figure)
    return figure, list(figure.subplots(ncols=columns, squeeze=False, **options).flat)


def label(name: object, longest: int = LONGEST_LABEL) -> str:
    """Long names lose their middle, since many differ only at the end."""
    text = printable(str(name))
    return text if len(text) <= longest else f"{text[: longest // 2]}…{text[1 - longest // 2 :]}"


def name_rows(axes: Axes, names: Sequence[object], longest: int = LONGEST_LABEL) -> None:
    """The first at the top."""
    axes.set_yticks(range(len(names)), [label(name, longest) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)


def name_columns(axes: Axes, names: Sequence[object], room: int = 100) -> None:
    """`room` is how many letters fit along the axis."""
    labels = [label(name, 22) for name in names]
    slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    longest = max(map(len, labels))
    axes.set_xticks(
        range(len(names)), labels, **(slant if longest > 2 and longest * len(labels) > room else {})
    )
    axes.tick_params(axis="x", length=0, labelsize=9 if len(names) <= 40 else 6.5)


def by_round(axes: Axes) -> None:
    axes.set_xlabel("round")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.grid(axis="y")


def in_bytes(axis: Any) -> None:
    axis.set_major_formatter(EngFormatter("B"))
    axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))


def progress_panels(score: str, clock: str, height: float = 3.0) -> tuple[Figure, list[Axes]]:
    """A score by round, by time and by traffic."""
    figure, axes = panels(3, height, sharey=True)
    by_round(axes[0])
    axes[0].set_ylabel(score)
    for own, name in zip(axes[1:], (clock, "traffic, both ways"), strict=True):
        own.set_xlabel(name)
        own.grid(axis="y")
    axes[1].xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    in_bytes(axes[2].xaxis)
    return figure, axes


def legend(
    figure: Figure, handles: Sequence[Any], names: Sequence[object], longest: int = LONGEST_LABEL
) -> None:
    labels = [label(name, longest) for name in names]
    columns = max(1, min(len(labels), 120 // (max(map(len, labels)) + 8)))
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)


def marker_for(points: int) -> str | None:
    """A line of one point would not show."""
    return "." if points < 15 else None
