import json
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fedcore.cli.display import PlainDisplay
from fedcore.cli.options import PATH, saved_model_options
from fedcore.cli.wording import table
from fedcore.errors import FedcoreError, Refused
from fedcore.runs.claim import RUNS
from fedcore.text import plural, printable

if TYPE_CHECKING:
    from pandas import DataFrame

    from fedcore.explaining import Explanation

PAGE, VALUES = "explanation.html", "shap.csv"
FEATURES_SHOWN = 10
ROWS_SHOWN, IMAGES_SHOWN, MOST_ROWS_SHOWN = 3, 8, 64


@click.command()
@saved_model_options
@click.option(
    "--row",
    "numbers",
    multiple=True,
    type=click.IntRange(1),
    metavar="N",
    help="Explain this prediction; the first data row is 1. Repeat it for each.  [default: the first few]",
)
@click.option("--out", type=PATH, help=f"The folder for {PAGE} and {VALUES}.  [default: under runs/]")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def explain(
    model_file: Path,
    file: str,
    model: str | None,
    encoding: str | None,
    sheet: str | None,
    numbers: tuple[int, ...],
    out: Path | None,
    as_json: bool,
) -> None:
    """Say which features drive a saved model on FILE, and why it makes single predictions.

    It all happens on this machine.
    """
    if len(numbers) > MOST_ROWS_SHOWN:
        raise Refused(f"Give --row at most {MOST_ROWS_SHOWN} times. {VALUES} has the values of many rows.")
    from fedcore.predicting import load
    from fedcore.report.page import check_replaceable, write_page
    from fedcore.report.predictions import heading, predictions_page

    out = out or RUNS / f"explanation-{datetime.now():%Y%m%d-%H%M%S}"
    check_replaceable(out / PAGE, out / VALUES)
    with PlainDisplay():
        found = load(model_file, model=model).explain(file, encoding=encoding, sheet=sheet)
    is_images = found.game.preparation.inputs.kind == "images"
    numbers = numbers or tuple((found.usable[: IMAGES_SHOWN if is_images else ROWS_SHOWN] + 1).tolist())
    rows = {number: found.row(number - 1) for number in numbers}
    notes = [f"Mean absolute SHAP values over {plural(len(found.shap), 'row')}, in {found.overall['unit']}."]
    if agreed := found.agreement:
        notes.append(
            f"SHAP and LIME rank the features alike with a Spearman correlation of {agreed.spearman:.2f}, "
            f"and share {agreed.top_shared:.0%} of their five strongest."
        )
    if as_json:
        click.echo(json.dumps(_as_json(found, rows)))
    elif not is_images:
        strongest = [
            [str(name), f"{value:.4g}"] for name, value in found.importance.iloc[:FEATURES_SHOWN].items()
        ]
        click.echo("\n".join([*map(printable, notes), table([["feature", "importance"], *strongest])]))
        for number, row in rows.items():
            click.echo(f"\n{printable(heading(number, row))}\n{_as_text(row)}")
    images = [found.game.rows.inputs[n - 1].permute(1, 2, 0).cpu().numpy() for n in rows] if is_images else []
    write_page(out / PAGE, lambda: predictions_page(found.overall, notes, rows, images))
    _write_values(found, out / VALUES)
    click.echo(printable(f"{PAGE} and {VALUES} are in {out}"), err=True)


def _as_text(row: "DataFrame") -> str:
    words = [name for name in ("value", "condition") if name in row]
    scores = [name for name in ("shap", "lime") if name in row]
    lines = [
        [str(name), *own[words], *(f"{value:+.3g}" for value in own[scores])]
        for name, own in row.iloc[:FEATURES_SHOWN].iterrows()
    ]
    return table([["feature", *words, *map(str.upper, scores)], *lines], left=1 + len(words))


def _as_json(found: "Explanation", rows: dict[int, "DataFrame"]) -> dict[str, Any]:
    return {
        "importance": found.importance.to_dict(),
        "shap_lime_agreement": found.agreement and found.agreement._asdict(),
        "rows": [
            {"row": number, **row.attrs, "features": row.to_dict("index")} for number, row in rows.items()
        ],
    }


def _write_values(found: "Explanation", path: Path) -> None:
    from fedcore.tables import Column
    from fedcore.tables.writing import write_csv

    columns = [("row", found.shap.index.to_numpy() + 1), ("base", found.base.to_numpy())]
    columns += [(f"shap_{name}", values.to_numpy()) for name, values in found.shap.items()]
    try:
        with path.open("w", encoding="utf-8", newline="") as output:
            write_csv(output, [Column(name, "number", values) for name, values in columns])
    except OSError as error:
        raise FedcoreError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from None
