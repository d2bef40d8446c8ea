"""From cells to columns of numbers, dates or text. What one column proves about the file helps the others."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedcore.tables.column import Column, Floats, Kind
from fedcore.tables.dates import read_dates
from fedcore.tables.numbers import finite, plain_numbers, read_numbers
from fedcore.tables.spelling import NO_NUMBER, NO_TEXT, quoted
from fedcore.tables.twoways import FIRST, SECOND

FEW_VALUES = 10  # up to this many, numbers and words in one column are categories, such as 1, 2, 3a
MOSTLY = 0.5
MANY_SPELLINGS = 1000  # beyond it, a column of plain numbers keeps only the numbers
EXACT_IN_FLOAT32 = 2**24
DOUBTS = {
    "number": "the mark may set off decimals or thousands. Save it with a decimal point and no other mark",
    "date": "the day or the month may come first. Save the dates as 2024-12-31",
}

_NO_NUMBER, _NO_TEXT = pa.array(sorted(NO_NUMBER)), pa.array(sorted(NO_TEXT))


class Interpreter:
    """Reads one file, whose cells may come in several batches."""

    def __init__(self, *, commas_group: bool = False, point_by_default: bool = True) -> None:
        """The arguments settle 1,234 and 1.234 in a file that proves no decimal mark."""
        self._commas_group, self._point_by_default = commas_group, point_by_default
        self._rows = 0
        self._proven: dict[Kind, set[int]] = {"number": set(), "date": set()}

    def columns(self, names: Sequence[str], arrays: Sequence[pa.Array], *, large: bool) -> list[Column]:
        """A large file gives up the spelling of its measurements, and half their precision."""
        drafts = [self._draft(name, array, large) for name, array in zip(names, arrays, strict=True)]
        self._rows += len(arrays[0]) if arrays else 0
        return [draft if isinstance(draft, Column) else self._settle(draft) for draft in drafts]

    def _draft(self, name: str, array: pa.Array, large: bool) -> "Column | _Cells":
        if typed := _already_typed(name, array, large):
            return typed
        texts = _as_text(array)
        marks = self._proven["number"]
        is_plain = marks == {FIRST} or (not marks and self._point_by_default)
        if (
            large
            and is_plain
            and len(texts[: 10 * MANY_SPELLINGS].unique()) > min(MANY_SPELLINGS, len(texts) / 2)
        ):
            with_gaps = pc.if_else(pc.equal(texts, ""), None, texts)
            if (
                not _has_codes(texts[: 10 * MANY_SPELLINGS])
                and (numbers := plain_numbers(with_gaps)) is not None
            ):
                return Column(name, "number", _compact(numbers))
        cells = _Cells(name, texts, self._rows)
        if cells.kind in self._proven:
            self._proven[cells.kind] |= cells.readings.evidence()
        return cells

    def _settle(self, cells: "_Cells") -> Column:
        ways, problem = cells.readings.evidence() or self._proven.get(cells.kind, set()), cells.problem
        if cells.kind in DOUBTS and len(doubtful := cells.spellings[cells.readings.ambiguous()]):
            if cells.kind == "number" and not cells.readings.evidence():
                ways = self._likely_marks(ways, commas=any("," in text for text in doubtful))
            if len(ways) != 1:
                problem = problem or f"has {quoted(doubtful[0])}, where {DOUBTS[cells.kind]}"
        return Column(
            cells.name, cells.kind, cells.places, cells.spellings, cells.readings.read(ways), problem
        )

    def _likely_marks(self, proven: set[int], *, commas: bool) -> set[int]:
        """For a column that proves nothing itself."""
        if self._commas_group and not commas:  # here another column's 1,2 may well be a list
            return set() if proven == {SECOND} else {FIRST}
        return proven or ({FIRST} if (self._commas_group if commas else self._point_by_default) else set())


class _Cells:
    """A column of text, with every reading of its distinct spellings."""

    def __init__(self, name: str, texts: pa.Array, rows_before: int) -> None:
        encoded = texts.dictionary_encode()
        distinct = pc.utf8_trim_whitespace(encoded.dictionary)
        self.name = name
        self.places = encoded.indices.to_numpy().astype(np.min_scalar_type(len(distinct)))
        self.spellings = distinct.to_numpy(zero_copy_only=False)
        lower = pc.utf8_lower(distinct)
        filled = ~pc.is_in(lower, _NO_NUMBER).to_numpy(zero_copy_only=False)
        self.readings = read_numbers(distinct)
        self.kind: Kind = "number"
        self.problem: str | None = None
        strays = filled & self.readings.unreadable()
        if strays.sum() > filled.sum() / 2:
            dates = read_dates(distinct)
            if (not_dates := filled & dates.unreadable()).sum() < strays.sum():
                self.readings, self.kind, strays = dates, "date", not_dates
        readable = filled.sum() - strays.sum()
        if not filled.any():
            self.kind = "empty" if pc.all(pc.is_in(lower, _NO_TEXT), min_count=0).as_py() else "text"
        elif (
            strays.any()
            and readable > FEW_VALUES
            and strays[self.places].sum() <= MOSTLY * filled[self.places].sum()
        ):
            row = np.flatnonzero(strays[self.places])[0]
            self.problem = (
                f"has {quoted(self.spellings[self.places[row]])} in row {rows_before + row + 1:,}, which "
                f"is not a {self.kind}. Correct or empty such cells, or name it in --category or --drop"
            )
        elif strays.any() or (readable <= FEW_VALUES and pc.any(pc.equal(lower, "none")).as_py()):
            self.kind = "text"
        elif (
            self.kind == "number" and 0 < (percents := pc.sum(pc.ends_with(distinct, "%")).as_py()) < readable
        ):
            self.problem = f"has a per cent sign on only {percents} of its values. Write all alike"


def _already_typed(name: str, array: pa.Array, large: bool) -> Column | None:
    kind: Kind = "number"
    if pa.types.is_timestamp(array.type) or pa.types.is_date(array.type):
        local = pc.local_timestamp(array) if getattr(array.type, "tz", None) else array
        array, kind = pc.cast(pc.cast(local, pa.date32(), safe=False), pa.int32()), "date"
    if not any(test(array.type) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)):
        return None
    numbers = finite(pc.cast(array, pa.float64(), safe=False).to_numpy(zero_copy_only=False))
    if pa.types.is_integer(array.type) and (np.abs(numbers) > 2**53).any():
        return None
    return Column(name, "empty" if np.isnan(numbers).all() else kind, _compact(numbers) if large else numbers)


def _has_codes(texts: pa.Array) -> bool:
    """Digits that a number would not give back: leading zeros, or more than a float holds."""
    return bool(pc.any(pc.match_substring_regex(texts, r"^(0\d|\d{16,}$)")).as_py())


def _as_text(array: pa.Array) -> pa.Array:
    if pa.types.is_boolean(array.type):
        array = pc.if_else(array, "True", "False")
    with suppress(pa.ArrowException):
        return pc.cast(array, pa.string()).fill_null("")
    return pa.array(["" if cell is None else str(cell) for cell in array.to_pylist()], pa.string())


def _compact(numbers: Floats) -> Floats:
    return numbers if (np.abs(numbers) > EXACT_IN_FLOAT32).any() else numbers.astype(np.float32)
