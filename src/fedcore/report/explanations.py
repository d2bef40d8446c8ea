"""Figures of an explanation, as `explain.pooling` gives it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.patches import Patch

from fedcore.report import canvas
from fedcore.report.canvas import BLUE, GREY, RED, Picture
from fedcore.report.page import Section, Table
from fedcore.text import natural_order, plural

MOST_FEATURES = 20
MOST_COLUMNS = 24
MAPS_ACROSS = 8
STEADY = 0.5  # the share of a feature's importance that must point one way for it to have a direction

Explanation = Mapping[str, Any]


def explanation_section(found: Explanation) -> Section:
    sites = plural(len(found["per_site"]), "site")
    notes = [
        "SHAP values say how far each feature moves a prediction from that of a typical row, "
        f"in {found['unit']}. "
        f"They were computed at {sites}, and only means over ten rows or more were sent. "
        "They describe the model, not causes."
    ]
    if lime := found["lime"]:
        notes.append(
            f"On {lime['rows']:,} rows, LIME and SHAP have a Spearman correlation of "
            f"{lime['spearman']:.2f}, and share {lime['top_shared']:.0%} of their five strongest features."
        )
    return Section(
        "Explanations", notes, [*overall_pictures(found), *_by_site(found), *_disagreements(found)]
    )


def overall_pictures(found: Explanation) -> Iterator[Picture]:
    if found["side"]:
        trends = dict(list(found["trends"].items())[: 4 * MAPS_ACROSS - 1])
        caption = (
            "The first map is each cell's importance. The others are the mean attribution of the images "
            "given each class that is common enough: red speaks for the class, and blue against it."
        )
        maps = {"importance": found["importance"]} | {f"class {name}": own for name, own in trends.items()}
        yield Picture("attribution-maps", "Where the model looks", caption, draw_maps(maps, found["side"]))
        return
    yield _importance(found)
    if len(found["per_class"]) > 2:
        caption = "Mean absolute SHAP value towards each class."
        figure = _heatmap(found, dict(list(found["per_class"].items())[:MOST_COLUMNS]), "mean |SHAP|")
        yield Picture("importance-by-class", "Importance by class", caption, figure)


def _strongest(found: Explanation) -> Any:
    return np.argsort(-np.array(found["importance"]), kind="stable")[:MOST_FEATURES]


def _importance(found: Explanation) -> Picture:
    top = _strongest(found)
    figure, (axes,) = canvas.panels(height=1.2 + 0.22 * len(top))
    colours, caption = [BLUE] * len(top), f"The {len(top)} strongest of {len(found['features']):,} features."
    if found["kind"] == "table" and 0 < len(found["trends"]) == found["outputs"] <= 2:
        name, trends = list(found["trends"].items())[-1]
        slopes = np.array(trends)[top] / np.array(found["per_class"][name])[top].clip(min=1e-30)
        colours = list(np.select([slopes > STEADY, slopes < -STEADY], [RED, BLUE], GREY))
        what = canvas.label(found["subject"] if found["outputs"] == 1 else f"{found['subject']} = {name}", 36)
        keys = {RED: f"higher raises {what}", BLUE: "higher lowers it", GREY: "a category, or both ways"}
        canvas.legend(figure, [Patch(color=colour) for colour in keys], list(keys.values()), longest=60)
    axes.barh(range(len(top)), np.array(found["importance"])[top], color=colours, height=0.7)
    axes.set_xlabel(f"mean |SHAP|, in {canvas.label(found['unit'])}")
    axes.grid(axis="x")
    canvas.name_rows(axes, [found["features"][place] for place in top])
    return Picture("importance", "Feature importance", caption, figure)


def _heatmap(found: Explanation, columns: Mapping[str, Any], unit: str) -> Any:
    top = _strongest(found)
    figure, (axes,) = canvas.panels(height=1.4 + 0.22 * len(top))
    values = np.array(list(columns.values()))[:, top].T
    image = axes.imshow(values, cmap="Blues", vmin=0, aspect="auto", interpolation="none")
    canvas.name_columns(axes, list(columns), room=70)
    canvas.name_rows(axes, [found["features"][place] for place in top])
    figure.colorbar(image, label=unit, pad=0.01)
    return figure


def draw_maps(maps: Mapping[str, Sequence[float]], side: int, images: Sequence[Any] = ()) -> Any:
    """Each on its own scale, in one mosaic. With `images`, each map has its picture above it."""
    step, pitch = side + max(1, side // 8), side * 1.35
    across, lines = min(max(len(maps), 4), MAPS_ACROSS), 2 if len(images) else 1
    down = -(-len(maps) // across) * lines
    figure, (axes,) = canvas.panels(height=min(canvas.WIDTH / across, 1.8) * down * pitch / step)
    for place, (name, flat) in enumerate(maps.items()):
        x, y, values = place % across * step, place // across * pitch * lines, np.reshape(flat, (side, side))
        axes.text(x, y - side / 30, canvas.label(name, 20), size=8, va="bottom", in_layout=False)
        if len(images):
            axes.imshow(images[place], cmap="gray", extent=(x, x + side, y + side, y), interpolation="none")
            y += step
        most, extent = np.abs(values).max() or 1, (x, x + side, y + side, y)
        is_signed = values.min() < 0
        axes.imshow(
            values,
            "RdBu_r" if is_signed else "Greys",
            vmin=-most * is_signed,
            vmax=most,
            extent=extent,
            interpolation="none",
        )
    axes.set(xlim=(0, across * step), ylim=(down * pitch - side / 4, -side / 4))
    axes.set_axis_off()
    return figure


def _most_different(found: Explanation, count: int) -> list[str]:
    return sorted(found["disagreement"], key=lambda site: -found["disagreement"][site])[:count]


def _shares(values: Sequence[float]) -> Any:
    return np.array(values) / (sum(values) or 1)


def _by_site(found: Explanation) -> Iterator[Picture]:
    if len(found["per_site"]) < 2:
        return
    sites = sorted(
        _most_different(found, 2 * MAPS_ACROSS if found["side"] else MOST_COLUMNS), key=natural_order
    )
    caption = "How each site's importance is shared out."
    if len(sites) < len(found["per_site"]):
        caption += f" These are the {len(sites)} sites that differ most from the rest."
    if found["side"]:
        figure = draw_maps({f"site {site}": found["per_site"][site] for site in sites}, found["side"])
    else:
        shares = {site: 100 * _shares(found["per_site"][site]) for site in sites}
        figure = _heatmap(found, shares, "% of the site's importance")
    yield Picture("importance-by-site", "Importance by site", caption, figure)


def _disagreements(found: Explanation) -> Iterator[Table]:
    if len(found["per_site"]) < 2 or found["side"]:
        return
    overall = _shares(found["importance"])
    rows = [["site", "relies more on", "relies less on", "difference"]]
    for site in _most_different(found, 10):
        own = _shares(found["per_site"][site])
        ends = [
            f"{found['features'][place]} ({own[place]:.1%} against {overall[place]:.1%})"
            for place in ((own - overall).argmax(), (own - overall).argmin())
        ]
        rows.append([site, *ends, f"{found['disagreement'][site]:.0%}"])
    caption = (
        "The difference is the share of a site's importance that lies on other features than overall. "
        "A large one can mean another population, or a column that is recorded differently."
    )
    yield Table("Where sites disagree", caption, rows, words=3)
