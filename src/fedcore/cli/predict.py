import os
import sys
from pathlib import Path

import click

from fedcore.cli.display import PlainDisplay
from fedcore.cli.options import saved_model_options


@click.command()
@saved_model_options
@click.option(
    "--keep", multiple=True, metavar="COLUMN", help="Copy this column, such as an id, to the output."
)
def predict(
    model_file: Path,
    file: str,
    keep: tuple[str, ...],
    model: str | None,
    encoding: str | None,
    sheet: str | None,
) -> None:
    """Predict for every row of FILE, in order. The result is CSV on standard output."""
    from fedcore.data.formats.images import IMAGE
    from fedcore.predicting import load
    from fedcore.tables import Reading
    from fedcore.tables.writing import write_csv

    with PlainDisplay():
        loaded = load(model_file, model=model)
        samples = loaded.read(file, Reading(encoding=encoding, sheet=sheet))
        if loaded.preparation.inputs.kind == "images" and IMAGE in samples.table:
            keep = keep or (IMAGE,)
        columns = [*(samples.table[name] for name in keep), *loaded.columns(samples)]
    with open(os.dup(sys.stdout.fileno()), "w", encoding="utf-8", newline="") as output:  # noqa: PTH123
        write_csv(output, columns, as_spelt=True)
