"""CSV and its relatives."""

import csv
import io
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from fedcore.errors import BadData
from fedcore.tables.grid import (
    TOP_ROWS,
    assemble,
    check_width,
    find_header,
    note_skipped,
    rows_of_units,
    without_filler,
)
from fedcore.tables.interpreter import Interpreter
from fedcore.tables.source import BLOCK_BYTES, encoding_of, opened
from fedcore.tables.table import Reading, Table

DELIMITERS = "\t;|,"  # on a tie the first wins: commas also occur in numbers
TOP_CHARACTERS = 8 * 2**20


def read_delimited(path: Path, reading: Reading) -> Table:
    encoding = encoding_of(path, reading.encoding)
    try:
        with opened(path) as file:
            lines = _top_lines(io.TextIOWrapper(file, encoding, newline=""))
        delimiter = max(DELIMITERS, key=lambda candidate: _regularity(lines, candidate))
        header, skip = (
            (reading.header, 0) if reading.header else _header(lines, delimiter, reading, str(path))
        )
        check_width(len(header), str(path))
        interpreter = Interpreter(commas_group=delimiter == ",", point_by_default=delimiter != ";")
        return assemble(header, _batches(path, encoding, delimiter, header, skip), interpreter, str(path))
    except UnicodeError:
        raise BadData(
            f"{path} is not {encoding} text throughout. Save it as UTF-8, or give --encoding."
        ) from None
    except (csv.Error, pa.ArrowInvalid) as error:
        raise BadData(f"{path} cannot be read as a table: {error!s:.200}. Save it again as CSV.") from None


def _top_lines(text: io.TextIOWrapper) -> list[str]:
    lines: list[str] = []
    room = TOP_CHARACTERS
    while len(lines) < TOP_ROWS and room > 0 and (line := text.readline(TOP_CHARACTERS)):
        lines.append(line if lines else line.removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}"))
        room -= len(line)
    return lines


def _regularity(lines: Sequence[str], delimiter: str) -> float:
    """How many rows have the commonest width above one. A single column counts as comma-separated."""
    try:
        widths = Counter(len(row) for row in csv.reader(lines, delimiter=delimiter) if len(row) > 1)
    except csv.Error:
        widths = Counter()
    return max(widths.values(), default=0.5 if delimiter == "," else 0)


def _header(lines: Sequence[str], delimiter: str, reading: Reading, source: str) -> tuple[list[str], int]:
    """The names, and the number of lines up to the first row."""
    reader = csv.reader(lines, delimiter=delimiter)
    rows, ends = zip(*[(row, reader.line_num) for row in reader], strict=True) if lines else ((), ())
    index = find_header(rows, reading, source)
    header, below = list(rows[index]), [row for row in rows[index + 1 :] if len(row) > 1]
    if below and all(len(row) == len(header) + 1 for row in below):
        # Either every row ends with a delimiter, or R has put row names in front.
        header.insert(0 if any(row[-1].strip() for row in below) else len(header), "")
    elif below and not header[-1].strip() and all(len(row) == len(header) - 1 for row in below):
        header.pop()
    return header, ends[index + rows_of_units(rows[index + 1 :], source)]


def _batches(
    path: Path, encoding: str, delimiter: str, header: Sequence[str], skip: int
) -> Iterator[list[pa.Array]]:
    misfits: list[Any] = []

    def judge(row: Any) -> str:
        text = row.text.strip()
        if not text.strip(delimiter + " "):
            return "skip"
        if text.startswith("# ") or (
            row.actual_columns == 1 and " " in text and not set(text) & set(DELIMITERS)
        ):
            note_skipped(str(path), text)
            return "skip"
        misfits.append(row)
        return "error"

    names = [str(place) for place in range(len(header))]
    try:
        with opened(path) as file:
            batches = arrow_csv.open_csv(
                file,
                arrow_csv.ReadOptions(
                    column_names=names,
                    skip_rows=skip,
                    encoding=encoding,
                    block_size=BLOCK_BYTES,
                    use_threads=False,
                ),
                arrow_csv.ParseOptions(
                    delimiter=delimiter, newlines_in_values=True, invalid_row_handler=judge
                ),
                arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
            batch: Any
            for batch, following in itertools.pairwise(itertools.chain(batches, [None])):
                for cells in batch.columns:
                    _check_quotes(cells, delimiter, len(header), path)
                yield without_filler(batch.columns, header, str(path), last=following is None)
    except pa.ArrowInvalid as error:
        if misfits:
            row = misfits[0]
            raise BadData(
                f"{path} has a row of {row.actual_columns} cells where its header has {len(header)}: "
                f"{row.text[:60]!r}. Complete that row, or put quotes around a cell with {delimiter!r} in it."
            ) from None
        if "UTF8" in str(error):
            raise UnicodeError from None
        if "Empty CSV" not in str(error) and "Could not skip" not in str(error):
            raise


def _check_quotes(cells: pa.Array, delimiter: str, width: int, path: Path) -> None:
    """A stray quote swallows whole rows, so what is left still has the right width."""
    if width < 3 or b"\n" not in (cells.buffers()[2] or pa.py_buffer(b"")).to_pybytes():
        return
    for cell in cells.filter(pc.match_substring(cells, "\n")).to_pylist():
        if cell.count(delimiter) == cell.rstrip().count("\n") * (width - 1) > 0:
            raise BadData(
                f"{path} has a quote that is never closed, before {cell[:40]!r}. Close or remove it."
            )
