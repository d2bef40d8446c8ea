"""Columns that say who a row is about, or hold prose. They are no features, and their values stay here."""

import re
from functools import lru_cache

import numpy as np

from fedcore.tables import Column, Table
from fedcore.tables.column import Indices

_WHO = (
    "patient|pat|pt|subject|person|participant|individual|customer|client|member|user|employee|student|"
    "account|record|medical record|case|encounter|sample|row|serial|nhs|hospital|social security|passport"
)
_ONE = (
    rf"({_WHO}|lesion) ?(id|identifier|no|nr|nbr|num|number|code|key|ref|name)|id ({_WHO})|"
    r"id|pid|mrn|ssn|patient|(patienten|fall|versicherten) ?(nummer|nr|id)"
)
_ALWAYS = re.compile(
    rf"{_ONE}|uid|uuid|guid|rownames|unnamed \d+|"
    r"(first|last|full|given|family|middle|sur|fore|vor|nach)? ?name"
)
# 'admission type id' with eight values, or 'phone' with yes and no, are ordinary columns.
_IF_VARIED = re.compile(
    r"(.* )?(id|identifier|uid|uuid|mrn|ssn|ip|e ?mail|(tele)?phone( number)?|address|street|zip( ?code)?|"
    r"post(al)? ?code|iban|url)|index|no|nr|num|number|subject|participant|person|customer|case|record|row"
)
_GROUPING = re.compile(rf"(?!hospital)({_ONE}|subject|participant|(full )?name)")
_PROSE = re.compile(r"(.* )?(comment|note|remark|narrative|free ?text)s?")

VARIED = 20
LONG_NUMBER = 10**7
FEWEST_TO_JUDGE = 30
MOST_VISITS = 50


@lru_cache(maxsize=2**16)
def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def is_named_identifier(column: Column) -> bool:
    words = _words(column.name)
    if _ALWAYS.fullmatch(words):
        return not (numbers := _whole_numbers(column)).size or bool(
            numbers.max() > 1
        )  # PID is also a disease
    if not _IF_VARIED.fullmatch(words) or (column.kind != "text" and not _whole_numbers(column).size):
        return False
    return len(np.unique(column.values)) > min(VARIED, max(2, len(column) / 2))


def counts_rows(column: Column) -> bool:
    """Whole numbers that never repeat, and that rise from row to row, leave few gaps or are all very long."""
    numbers = _whole_numbers(column)
    if len(numbers) < FEWEST_TO_JUDGE or len(np.unique(numbers[:1000])) < len(numbers[:1000]):
        return False
    low, high = numbers.min(), numbers.max()
    long = low >= LONG_NUMBER and high < 10 * low
    regular = (np.diff(numbers) > 0).all() or high - low < 1.5 * len(numbers) or long
    return bool(regular) and len(np.unique(numbers)) == len(numbers)


def is_named_prose(column: Column) -> bool:
    return column.kind == "text" and bool(_PROSE.fullmatch(_words(column.name)))


def _whole_numbers(column: Column) -> Indices:
    """All of them, if every cell that has a value holds one; otherwise none."""
    if column.kind != "number" or column.problem:
        return np.empty(0, np.int64)
    numbers = column.numbers()
    numbers = numbers[~np.isnan(numbers)]
    return numbers if (numbers == np.floor(numbers)).all() else numbers[:0]  # type: ignore[return-value]


def runs_in_blocks(column: Column) -> bool:
    """Text whose many values each fill one short run of rows, as a name does in a list of visits."""
    if column.kind != "text":
        return False
    runs = 1 + np.count_nonzero(np.diff(column.values))
    is_short = max(VARIED, len(column) / MOST_VISITS) < runs <= len(column) / 2
    return bool(is_short and runs <= 1.1 * len(np.unique(column.values)))


def subjects(table: Table) -> Indices | None:
    """Which rows are about the same patient or thing, if an identifier repeats. Its coarsest one decides."""
    found = None
    for column in filter(_may_group, table):
        codes = column.levels().codes
        lone = codes < 0
        codes[lone] = codes.max() + 1 + np.arange(lone.sum())
        if 1 < codes.max() + 1 < (len(table) if found is None else found.max() + 1):
            found = codes
    return found


def _may_group(column: Column) -> bool:
    words = _words(column.name)
    names_one = _GROUPING.fullmatch(words)
    return is_named_identifier(column) if names_one else runs_in_blocks(column)
