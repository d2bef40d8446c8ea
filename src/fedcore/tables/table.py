from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fedcore.errors import BadData
from fedcore.tables.column import Column, Indices, stacked
from fedcore.tables.spelling import name_key, quoted
from fedcore.text import suggest

MAX_COLUMNS = 25_000
MAX_CELLS = 2 * 10**9
MAX_NAME = 200


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What is known of a file before it is read."""

    encoding: str | None = None
    sheet: str | None = None
    expected: Collection[str] = ()  # names of columns, which tell the header from a title above it
    header: Sequence[str] | None = None  # the names, for a file that has none


class Table:
    """Columns by name, in any spelling of the name."""

    def __init__(self, columns: Iterable[Column], rows: int, source: str) -> None:
        self.columns = {name_key(column.name): column for column in columns}
        self.source = source
        self._rows = rows

    def __len__(self) -> int:
        return self._rows

    def __iter__(self) -> Iterator[Column]:
        return iter(self.columns.values())

    def __contains__(self, name: str) -> bool:
        return name_key(name) in self.columns

    def __getitem__(self, name: str) -> Column:
        if name not in self:
            lack = f"has no column {quoted(name)}"
            advice = suggest(name, [column.name for column in self])
            raise BadData(f"{self.source} {lack}. {advice}", f"its data {lack}")
        return self.columns[name_key(name)]

    def first_of(self, names: Iterable[str]) -> str | None:
        return next((self[name].name for name in names if name in self), None)

    def take(self, rows: Indices) -> "Table":
        return Table((column.take(rows) for column in self), len(rows), self.source)

    def adding(self, *columns: Column) -> "Table":
        """A column replaces any of the same name."""
        return Table([*self, *columns], len(self), self.source)

    def without(self, *names: str) -> "Table":
        keys = set(map(name_key, names))
        return Table((c for key, c in self.columns.items() if key not in keys), len(self), self.source)


def aligned(tables: Sequence[Table]) -> list[Table]:
    """A column that most tables have is empty in the others. One that few have is left out."""
    holders = Counter(key for table in tables for key in table.columns)
    names = {
        key: c.name for table in tables for key, c in table.columns.items() if holders[key] > len(tables) / 2
    }

    def column(table: Table, name: str) -> Column:
        return table[name] if name in table else Column(name, "empty", np.full(len(table), np.nan))

    return [
        Table([column(table, name) for name in names.values()], len(table), table.source) for table in tables
    ]


def stacked_tables(tables: Sequence[Table], source: str) -> Table:
    columns = zip(*aligned(tables), strict=True)
    return Table(
        [parts[0] if len(parts) == 1 else stacked(parts) for parts in columns], sum(map(len, tables)), source
    )
