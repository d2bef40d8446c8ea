"""Writing CSV that a spreadsheet or a terminal shows, and never runs."""

import csv
import re
from collections.abc import Iterable, Sequence
from typing import TextIO

import numpy as np

from fedcore.tables.column import Column
from fedcore.tables.spelling import FORMULA
from fedcore.text import printable

ROWS_AT_ONCE = 50_000


def inert(text: str) -> str:
    text = text if text.isprintable() else printable(" ".join(text.split()))
    return "'" + text if FORMULA.match(text) else text


def write_csv(file: TextIO, columns: Sequence[Column], *, as_spelt: bool = False) -> None:
    """Numbers and dates are otherwise written plainly: a few rows may not prove what their whole file did."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(inert(column.name) for column in columns)
    for start in range(0, len(columns[0]), ROWS_AT_ONCE):
        rows = np.arange(start, min(start + ROWS_AT_ONCE, len(columns[0])))
        writer.writerows(zip(*(_cells(column.take(rows), as_spelt) for column in columns), strict=True))


def _cells(column: Column, as_spelt: bool) -> Iterable[str]:
    if column.spellings is None and column.kind != "date":
        return map(_plain, column.values)
    places, spellings = column.spelt()
    if not (as_spelt or column.meanings is None or column.problem or column.kind == "text"):
        days, texts = Column(column.name, column.kind, column.meanings).spelt()
        # Digits that already say the same stay as they are: 00123 and 038.90 may be codes.
        spellings = [
            old if re.fullmatch(r"\d+\.?\d*", old) and float(old) == meaning else texts[place]
            for old, meaning, place in zip(spellings, column.meanings, days, strict=True)
        ]
    cells: list[str] = np.array(list(map(inert, spellings)), object)[places].tolist()
    return cells


def _plain(number: np.floating) -> str:
    text = str(number)
    if "e+" in text:
        return np.format_float_positional(number, trim="-")
    return "" if text == "nan" else text.removesuffix(".0")
