"""Any table file, or a data frame."""

from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from fedcore.errors import BadData
from fedcore.tables.delimited import read_delimited
from fedcore.tables.grid import TOP_ROWS, assemble, find_header, rows_of_units, without_filler
from fedcore.tables.interpreter import Interpreter
from fedcore.tables.source import opened, plain_name
from fedcore.tables.spelling import name_key
from fedcore.tables.table import Reading, Table
from fedcore.text import listing, suggest

if TYPE_CHECKING:
    from pandas import DataFrame

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET = (".parquet", ".pq")
SUFFIXES = (".csv", ".tsv", ".tab", *WORKBOOKS, *PARQUET)


def tables_in(folder: Path, pattern: str = "*") -> list[Path]:
    """Without hidden files, and the lock file of a workbook that is open."""
    paths = (path for path in sorted(folder.glob(pattern)) if not path.name.startswith((".", "~$")))
    return [path for path in paths if plain_name(path).suffix.lower() in SUFFIXES and path.is_file()]


def read_table(path: Path, reading: Reading) -> Table:
    suffix = plain_name(path).suffix.lower()
    if suffix in WORKBOOKS:
        return _read_workbook(path, reading)
    return _read_parquet(path) if suffix in PARQUET else read_delimited(path, reading)


def from_frame(frame: "DataFrame") -> Table:
    """Every row is kept, even an empty one, so that results line up with the frame."""
    arrays = []
    for _, series in frame.items():
        try:
            array = pa.array(series, from_pandas=True)
        except (pa.ArrowException, OverflowError):  # numbers and text in one column
            array = pa.array(
                ["" if gap else _cell_text(c) for c, gap in zip(series, series.isna(), strict=True)]
            )
        arrays.append(array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array)
    return assemble(list(map(str, frame.columns)), [arrays], Interpreter(), "The data frame")


def _read_parquet(path: Path) -> Table:
    from pyarrow import parquet

    try:
        with opened(path) as stream:
            file = parquet.ParquetFile(stream)
            names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
            batches = (batch.columns for batch in file.iter_batches(200_000, columns=names))
            return assemble(names, batches, Interpreter(), str(path))
    except pa.ArrowException as error:
        raise BadData(f"{path} is not a sound Parquet file: {error!s:.200}") from None


def _read_workbook(path: Path, reading: Reading) -> Table:
    sheets = dict(_sheets(path, reading.sheet))
    expected = set(map(name_key, reading.expected))
    fitting = {
        name: rows
        for name, rows in sheets.items()
        if any(expected.intersection(map(name_key, row)) for row in rows[:TOP_ROWS])
    }
    # A sheet that explains the columns names them too, but one under another.
    if (
        len(fitting) > 1
        and len(longest := [n for n, rows in fitting.items() if _is_data(rows, expected)]) == 1
    ):
        fitting = {longest[0]: fitting[longest[0]]}
    if len(candidates := fitting or sheets) > 1:
        raise BadData(f"{path} has tables on the sheets {listing(candidates)}. Choose one with --sheet.")
    rows = next(iter(candidates.values()), [])
    index = find_header(rows[:TOP_ROWS], reading, str(path))
    start = index + 1 + rows_of_units(rows[index + 1 : index + TOP_ROWS], str(path))
    arrays = [pa.array(cells[start:], pa.string()) for cells in zip(*rows, strict=True)]
    return assemble(
        rows[index], [without_filler(arrays, rows[index], str(path), last=True)], Interpreter(), str(path)
    )


def _is_data(rows: list[list[str]], expected: set[str]) -> bool:
    return bool(expected.intersection(map(name_key, rows[find_header(rows[:TOP_ROWS], Reading(), "")])))


def _sheets(path: Path, chosen: str | None) -> Iterator[tuple[str, list[list[str]]]]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with opened(path) as file, CalamineWorkbook.from_filelike(file) as book:
            if chosen is not None and chosen not in book.sheet_names:
                raise BadData(f"{path} has no sheet '{chosen}'. {suggest(chosen, book.sheet_names)}")
            for name in book.sheet_names if chosen is None else [chosen]:
                if rows := book.get_sheet_by_name(name, load_merged_cells=False).to_python():
                    yield name, [list(map(_cell_text, row)) for row in rows]
    except CalamineError as error:
        raise BadData(
            f"{path} cannot be opened as a workbook ({error}). Save it again, with no password."
        ) from None


def _cell_text(cell: object) -> str:
    """Text that can be read in only one way."""
    if isinstance(cell, float):
        text = repr(cell).removesuffix(".0")
        return text + "0" if text[-4:-3] == "." and "e" not in text else text
    return cell.isoformat() if isinstance(cell, date) else str(cell)
