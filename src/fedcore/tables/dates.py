"""Dates as people write them. They count to the day."""

import re
from contextlib import suppress
from datetime import date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from fedcore.tables.twoways import TwoWays

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY = r"\d\d?(st|nd|rd|th)?"
_YEAR = r"(\d{4}|\d\d)"
_EITHER_ORDER = rf"\d\d?[-/.] ?\d\d?[-/.] ?{_YEAR}"
_DATE = (
    rf"(?i)^([a-z]{{3,9}},? )?(\d{{4}}[-/.]\d\d?[-/.]\d\d?|(19|20)\d\d[-/]\d\d|{_EITHER_ORDER}"
    rf"|({_DAY}[-/. ]*)?{_MONTH}[-/ ]*({_DAY},? *)?{_YEAR})$"
)
_TIME = r"(?i)(t|,? +)\d\d?:\d\d(:\d\d([.,]\d+)?)? ?([ap]m)? ?(z|utc|gmt|[+-]\d\d:?(\d\d)?)?$"
_EPOCH = date(1970, 1, 1)
YEARS_AHEAD = 10  # a two-digit year further ahead than this lies in the last century


def read_dates(texts: pa.Array) -> TwoWays:
    """First with the day in front, then with the month."""
    days = pc.replace_substring_regex(texts, _TIME, "")
    days = pc.if_else(pc.match_substring_regex(days, _DATE), days, "").dictionary_encode()
    meant = np.array([_both_ways(text) for text in days.dictionary.to_pylist()]).reshape(-1, 2)
    return TwoWays(*meant[days.indices.to_numpy()].T)


def _both_ways(text: str) -> tuple[float, float]:
    if not re.fullmatch(_EITHER_ORDER, text):
        # A spreadsheet shortens March 2018 to Mar-18.
        day = _days(f"1-{text}" if re.fullmatch(rf"(?i){_MONTH}[-/ ]\d\d", text) else text)
        return day, day
    first, second = map(int, re.findall(r"\d+", text)[:2])
    return (
        _days(text, day_first=True) if second <= 12 and first <= 31 else np.nan,
        _days(text) if first <= 12 and "." not in text else np.nan,
    )


def _days(text: str, *, day_first: bool = False) -> float:
    with suppress(ValueError, OverflowError):
        day = parser.parse(text, dayfirst=day_first, default=datetime(2000, 1, 1)).date()
        if day.year > date.today().year + YEARS_AHEAD and str(day.year) not in text:
            day = day.replace(year=day.year - 100)
        return (day - _EPOCH).days
    return np.nan
