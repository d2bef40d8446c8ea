import logging
import os
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fedcore.cli.display import PlainDisplay
from fedcore.cli.options import PATH, saved_model_options, secret_option
from fedcore.errors import Refused
from fedcore.text import flag, plural

if TYPE_CHECKING:
    from fedcore.tables import Column, Reading

logger = logging.getLogger(__name__)


@click.command()
@saved_model_options
@click.option(
    "--keep", multiple=True, metavar="COLUMN", help="Copy this column, such as an id, to the output."
)
@click.option(
    "--key", metavar="COLUMN", help="With a party's part of a vertical model.  [default: as in training]"
)
@click.option("--server", metavar="HOST:PORT", help="With a party's part: where `serve --predict` runs.")
@click.option("--server-name", help="The name on that server's certificate, if not its host.")
@click.option("--certs", type=PATH, help="The party's file, or its folder.  [default: certs]")
@secret_option
def predict(
    model_file: Path,
    file: str,
    keep: tuple[str, ...],
    model: str | None,
    encoding: str | None,
    sheet: str | None,
    **joint: Any,
) -> None:
    """Predict for every row of FILE, in order. The result is CSV on standard output."""
    from fedcore import predicting
    from fedcore.data.formats.images import IMAGE
    from fedcore.runs.model_file import VERTICAL_KEY, read_metadata
    from fedcore.tables import Reading
    from fedcore.tables.writing import write_csv

    path, reading = predicting.model_file(model_file), Reading(encoding=encoding, sheet=sheet)
    with PlainDisplay():
        if VERTICAL_KEY in read_metadata(path) and _is_a_part(path):
            columns = _jointly(path, file, reading, keep, model, **joint)
        elif given := [name for name, value in joint.items() if value]:
            raise Refused(f"{flag(given[0])} is for one party's part of a vertical model. Leave it out.")
        else:
            loaded = predicting.load(path, model=model)
            samples = loaded.read(file, reading)
            if loaded.preparation.inputs.kind == "images" and IMAGE in samples.table:
                keep = keep or (IMAGE,)
            columns = [*(samples.table[name] for name in keep), *loaded.columns(samples)]
    if columns:
        with open(os.dup(sys.stdout.fileno()), "w", encoding="utf-8", newline="") as output:  # noqa: PTH123
            write_csv(output, columns, as_spelt=True)


def _is_a_part(path: Path) -> bool:
    from fedcore.vertical.part import Description

    return Description.read(path).place is not None


def _jointly(
    path: Path,
    file: str,
    reading: "Reading",
    keep: tuple[str, ...],
    model: str | None,
    key: str | None,
    server: str | None,
    server_name: str | None,
    certs: Path | None,
    secret: Path | None,
) -> "list[Column]":
    """Only a label holder gets any columns."""
    from fedcore.launch import party
    from fedcore.net.dialling import Route
    from fedcore.predicting import predicted_columns
    from fedcore.vertical.member import Predictor
    from fedcore.vertical.part import Part

    about = (part := Part.load(path, model)).about
    table = party.read_own_table(file, reading, key := key or about.key)
    kept = [table[name] for name in keep or [key]]
    route = Route.find(about.parties[about.place or 0], certs or Path("certs"), server, server_name)
    own = party.belongings(route, table, key, secret=party.read_secret(secret))
    logger.info(
        "This is one party's part. The server must run `serve --predict RUN`, and the others this command."
    )
    member = party.PartyLine(route, partial(Predictor, own=own, part=part)).take_part()
    logger.info("All parties have %s of these %s.", f"{len(member.rows):,}", plural(len(table), "row"))
    return (
        [*kept, *predicted_columns(member.outputs, about.target, member.rows, len(table))]
        if about.target
        else []
    )
