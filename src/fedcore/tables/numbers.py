"""Numbers as people write them: 1234.5, 1,234.5, 1.234,5, 1 234,5, $1,234.50, (12), 12%."""

from contextlib import suppress
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedcore.tables.column import Floats
from fedcore.tables.twoways import TwoWays

Mark = Literal[".", ","]

LARGEST = 1e30  # beyond it, a number stands for infinity or for a gap
_SPACE = r"\s\x{a0}\x{202f}\x{2009}"


def plain_numbers(texts: pa.Array) -> Floats | None:
    """The fast way, for texts that are all as a program would write them."""
    with suppress(pa.ArrowInvalid):
        return finite(pc.cast(texts, pa.float64()).to_numpy(zero_copy_only=False))
    return None


def finite(numbers: Floats) -> Floats:
    return np.where(np.abs(numbers) <= LARGEST, numbers, np.nan)


def read_numbers(texts: pa.Array) -> TwoWays:
    """First with a decimal point, then with a decimal comma."""
    if (plain := plain_numbers(texts)) is not None:
        return TwoWays(plain, _with_mark(texts, ",", "."))
    texts = _without_unit(texts)
    percent = pc.ends_with(texts, "%").to_numpy(zero_copy_only=False)
    for pattern, replacement in (
        (r"^\((.*)\)$", r"-\1"),
        (r"^[\x{2212}\x{2013}]", "-"),
        (rf"[{_SPACE}]*[$€£¥][{_SPACE}]*|[{_SPACE}]*%$", ""),
        (rf"[{_SPACE}'\x{{2019}}](\d{{3}})\b", r"\1"),
    ):
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    scale = np.where(percent, 100, 1)
    return TwoWays(_with_mark(texts, ".", ",") / scale, _with_mark(texts, ",", ".") / scale)


def _without_unit(texts: pa.Array) -> pa.Array:
    """70 kg is a number if no cell has another unit."""
    units = pc.extract_regex(texts, rf"^[\d.,+-]+[{_SPACE}]+(?P<unit>[\pL°][\pL\d/°²³]{{0,9}})$").flatten()[0]
    distinct = pc.utf8_lower(units.drop_null()).unique()
    if len(distinct) != 1:
        return texts
    return pc.if_else(pc.is_valid(units), pc.replace_substring_regex(texts, rf"[{_SPACE}]+\S+$", ""), texts)


def _with_mark(texts: pa.Array, mark: Mark, group: Mark) -> Floats:
    whole = rf"(\d+|[1-9]\d{{0,2}}(\{group}\d{{3}})+)"
    fits = pc.match_substring_regex(texts, rf"^[+-]?({whole}(\{mark}\d*)?|\{mark}\d+)([eE][+-]?\d{{1,3}})?$")
    plain = pc.replace_substring(pc.replace_substring(pc.if_else(fits, texts, None), group, ""), mark, ".")
    return finite(pc.cast(plain, pa.float64()).to_numpy(zero_copy_only=False))
