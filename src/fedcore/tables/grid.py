"""Finding the table in a grid of cells: under its titles, and without its empty rows and footnotes."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedcore.errors import BadData
from fedcore.tables.column import Column, stacked
from fedcore.tables.interpreter import Interpreter
from fedcore.tables.spelling import NO_NUMBER, name_key, quoted, tidy
from fedcore.tables.table import MAX_CELLS, MAX_COLUMNS, MAX_NAME, Reading, Table

logger = logging.getLogger(__name__)

TOP_ROWS = 100  # the header is among these
FOOTER_ROWS = 20
LARGE_CELLS = 2_000_000

_NUMBER = re.compile(r"[+-]?[\d.,]+([eE][+-]?\d+)?")
_MEASURED = re.compile(r"[<>~+-]?[.,]?\d(?!0\^|/[^\W\d])")  # but not 10^9/l or 1/min
_SUMMARY = re.compile(r"(?i)(grand )?(totals?|sum|mean|average) ?(:|\(.*\))?")


def find_header(rows: Sequence[Sequence[str]], reading: Reading, source: str) -> int:
    """The first row with the most expected names, or else the first that is about as full as those below."""
    filled = [sum(1 for cell in row if cell.strip()) for row in rows]
    if not any(filled):
        raise BadData(f"{source} is empty.", "its data is empty")
    used = len({place for row in rows[len(rows) // 2 :] for place, cell in enumerate(row) if cell.strip()})
    expected = set(map(name_key, reading.expected))
    hits = [
        len(expected.intersection(map(name_key, row))) * (count > used / 2)
        for row, count in zip(rows, filled, strict=True)
    ]
    if any(hits):
        return hits.index(max(hits))
    enough = min(max(filled), max(used - max(1, used // 5), min(2, used), 1))
    index = next(index for index, count in enumerate(filled) if count >= enough)
    if sum(bool(_NUMBER.fullmatch(cell.strip())) for cell in rows[index]) > 0.9 * filled[index]:
        raise BadData(f"{source} starts with a row of numbers. Add a header row with the columns' names.")
    return index


def rows_of_units(rows: Sequence[Sequence[str]], source: str) -> int:
    """1 if the first row under the header has words over columns of numbers, and no number; otherwise 0."""
    first, *others = [[cell.strip() for cell in row] for row in rows] or [[]]
    numeric = [
        place
        for place in range(len(first))
        if sum(bool(_NUMBER.fullmatch("".join(row[place : place + 1]))) for row in others)
        > max(2, len(others) / 2)
    ]
    words = [first[place] for place in numeric if first[place].lower() not in NO_NUMBER]
    is_ruled = set(first) - {""} == {"-"}
    if not (is_ruled or (words and len(words) >= len(numeric) / 2)) or any(
        _MEASURED.match(cell) for cell in first
    ):
        return 0
    note_skipped(source, " ".join(filter(None, first)))
    return 1


def check_width(columns: int, source: str) -> None:
    if columns > MAX_COLUMNS:
        raise BadData(f"{source} has {columns:,} columns; the limit is {MAX_COLUMNS:,}. Remove some.")


def without_filler(
    arrays: Sequence[pa.Array], header: Sequence[str], source: str, *, last: bool
) -> list[pa.Array]:
    """Drop empty rows and repeats of the header, and from the last batch totals and footnotes."""
    unwanted = np.zeros(len(arrays[0]), bool)
    for texts in ([""] * len(header), header):
        unwanted[_rows_equal_to(texts, arrays)] = True
    for row in np.flatnonzero(~unwanted)[: -FOOTER_ROWS - 1 : -1] if last and len(arrays) > 2 else ():
        cells = [text for array in arrays if (text := array[row].as_py().strip())]
        is_note = len(cells) == 1 and cells[0] == arrays[0][row].as_py().strip() and " " in cells[0]
        is_summary = _SUMMARY.fullmatch(cells[0]) and pc.sum(pc.equal(arrays[0], cells[0])).as_py() <= 1
        if not (is_note or is_summary):
            break
        note_skipped(source, cells[0])
        unwanted[row] = True
    return [array.filter(~unwanted) for array in arrays] if unwanted.any() else list(arrays)


def note_skipped(source: str, text: str) -> None:
    logger.warning(
        "%s: the line that starts with %s is not a row of data, and is left out.", source, quoted(text)
    )


def _rows_equal_to(texts: Sequence[str], arrays: Sequence[pa.Array]) -> NDArray[np.int64]:
    rows = np.arange(len(arrays[0]))
    for text, array in zip(texts, arrays, strict=True):
        if not len(rows):
            break
        same = pc.equal(pc.utf8_trim_whitespace(array.take(rows)), text.strip())
        rows = rows[same.to_numpy(zero_copy_only=False)]
    return rows


def assemble(
    header: Sequence[str], batches: Iterable[Sequence[pa.Array]], interpreter: Interpreter, source: str
) -> Table:
    check_width(len(header), source)
    names = [tidy(name)[:MAX_NAME] or f"unnamed {place + 1}" for place, name in enumerate(header)]
    parts: list[list[Column]] = [[] for _ in names]
    rows = 0
    for arrays in batches:
        rows += len(arrays[0]) if arrays else 0
        if rows * len(names) > MAX_CELLS:
            raise BadData(f"{source} has over {MAX_CELLS:,} cells, which is the limit. Use a part of it.")
        for part, column in zip(
            parts, interpreter.columns(names, arrays, large=rows * len(names) > LARGE_CELLS), strict=True
        ):
            part.append(column)
    if not rows:
        raise BadData(f"{source} has no rows under its header.", "its data is empty")
    columns = []
    for written, part in zip(header, parts, strict=True):
        column = part[0] if len(part) == 1 else stacked(part)
        part.clear()
        if written.strip() or column.kind != "empty":
            columns.append(column)
    _check_repeats(columns, source)
    return Table(columns, rows, source)


def _check_repeats(columns: Sequence[Column], source: str) -> None:
    """A column that is there twice with the same cells is harmless."""
    counts = Counter(name_key(column.name) for column in columns)
    first: dict[str, Column] = {}
    for column in (column for column in columns if counts[name_key(column.name)] > 1):
        twin = first.setdefault(name_key(column.name), column)
        if not np.array_equal(twin.values, column.values, equal_nan=True) or not np.array_equal(
            np.asarray(twin.spellings), np.asarray(column.spellings)
        ):
            problem = f"has two different columns named {quoted(column.name)}"
            raise BadData(
                f"{source} {problem}. Rename one, or add a header row.", "it has two columns of one name"
            )
