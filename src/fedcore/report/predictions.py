"""The page that `fedcore explain` writes. Unlike a run's report, it shows single rows."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fedcore.report import canvas
from fedcore.report.canvas import BLUE, RED, Picture
from fedcore.report.explanations import draw_maps, overall_pictures
from fedcore.report.page import Page, Section

if TYPE_CHECKING:
    from pandas import DataFrame

MOST_FEATURES = 12


def predictions_page(
    overall: Mapping[str, Any], notes: Sequence[str], rows: Mapping[int, "DataFrame"], images: Sequence[Any]
) -> Page:
    """`rows` are by their number in the file."""
    if images:
        maps = {heading(n, row): row["shap"][overall["features"]].tolist() for n, row in rows.items()}
        caption = "Each image, with its predicted class. Red speaks for that class, and blue against it."
        singles = [Picture("images", "Attribution maps", caption, draw_maps(maps, overall["side"], images))]
    else:
        singles = [_single(number, row, overall["unit"]) for number, row in rows.items()]
    return Page(
        title=f"What predicts {overall['subject']}",
        subtitle="It shows single rows of your file. Keep it as private as the file.",
        sections=[
            Section("All rows", notes, list(overall_pictures(overall))),
            Section("Single rows", [], singles),
        ],
    )


def heading(number: int, row: "DataFrame") -> str:
    prediction = row.attrs["prediction"]
    return f"Row {number}: {prediction if isinstance(prediction, str) else format(prediction, '.4g')}"


def _single(number: int, row: "DataFrame", unit: str) -> Picture:
    top, methods = (
        row.iloc[:MOST_FEATURES],
        {"shap": "value"} | ({"lime": "condition"} if "lime" in row else {}),
    )
    figure, axes = canvas.panels(len(methods), 1 + 0.23 * len(top))
    for own, (method, words) in zip(axes, methods.items(), strict=True):
        own.barh(
            range(len(top)), top[method], color=[RED if v > 0 else BLUE for v in top[method]], height=0.7
        )
        own.axvline(0, color="black", linewidth=0.6)
        own.set(title=method.upper(), xlabel=canvas.label(unit))
        own.locator_params(axis="x", nbins=5)
        names = [
            f"{canvas.label(n, 22)}: {top[words][n] or 'missing'}" if words in top else n for n in top.index
        ]
        canvas.name_rows(own, names, longest=44)
    caption = "Red speaks for this prediction, or raises it, and blue against."
    if "lime" in row:
        caption += f" LIME's fit explains {row.attrs['fidelity']:.0%} of the variation around the row."
    return Picture(f"row-{number}", heading(number, row), caption, figure)
