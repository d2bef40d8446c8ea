"""Devices from a table, one in each row. Where a cell is empty, the job's distribution applies."""

import math
import re
from pathlib import Path
from typing import Any

from fedcore.client.choices import declared
from fedcore.errors import Refused
from fedcore.tables import Reading, name_key
from fedcore.tables.spelling import NO_TEXT, quoted
from fedcore.text import suggest

NUMBERS = {"seconds_per_row": "seconds_per_row", "down_mbps": "down", "up_mbps": "up", "dropout": "dropout"}
DECLARED = ("memory", "battery", "cost")
ONLINE = "online"
_PERIOD = re.compile(r"(\d+(?:\.\d+)?) *- *(\d+(?:\.\d+)?|inf)?")


def read_trace(path: str) -> list[dict[str, Any]]:
    """For each row, the fields of a Device that it sets."""
    from fedcore.tables.reading import read_table

    known = [*NUMBERS, *DECLARED, ONLINE]
    table = read_table(Path(path), Reading(expected=known))
    for column in table:
        if name_key(column.name) not in map(name_key, [*known, "id", "client", "device"]):
            raise Refused(
                f"{path} has an unknown column {quoted(column.name)}. {suggest(column.name, known)}"
            )
    rows: list[dict[str, Any]] = [{} for _ in range(len(table))]
    for name, field in NUMBERS.items():
        for row, value in zip(rows, table[name].numbers().tolist() if name in table else (), strict=False):
            if not math.isnan(value):
                row[field] = value
                if not (0 <= value < 1 if field == "dropout" else value > 0):
                    wanted = "from 0 to under 1" if field == "dropout" else "above 0"
                    raise Refused(f"{path} has {value:g} in column '{name}', which must be {wanted}.")
    for name in DECLARED:
        for row, value in zip(rows, table[name].numbers().tolist() if name in table else (), strict=False):
            if not math.isnan(value):
                row["resources"] = row.get("resources", {}) | declared({name: value})
    if ONLINE in table:
        places, spellings = table[ONLINE].spelt()
        for row, place in zip(rows, places, strict=True):
            if spellings[place].lower() not in NO_TEXT:
                row["absences"] = _absences(spellings[place], path)
    return rows


def _absences(text: str, path: str) -> tuple[tuple[float, float], ...]:
    """From periods online, such as `0-100 250-400 900-`, to the gaps between them."""
    edges = [0.0, *(float(time or "inf") for period in _PERIOD.findall(text) for time in period), math.inf]
    if _PERIOD.sub("", text).strip(" ,;") or edges != sorted(edges):
        raise Refused(
            f"{path} has {quoted(text)} in column '{ONLINE}'. Write periods in order: 0-100 250-400 900-"
        )
    return tuple((start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if start < end)
