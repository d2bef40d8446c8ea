"""When two spellings mean the same."""

import re
import unicodedata
from functools import lru_cache

# 'None' and '-' are values in a column of text, such as complications or a test's result.
NO_TEXT = frozenset({"", "?", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "\\n"})
NO_NUMBER = NO_TEXT | {
    *("-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "none", "missing", "unknown", "n.a.", "n.d.", "nd"),
    *("inf", "+inf", "-inf", "infinity", "+infinity", "-infinity", "#div/0!", "#value!", "#num!", "#null!"),
}
FORMULA = re.compile(r"[=+\-@](?![\d.,]*([eE][+-]?\d+)?$)")
_INVISIBLE = dict.fromkeys(map(ord, "\0\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}"))
_TRUTH = {"true": "1", "yes": "1", "false": "0", "no": "0"}


def tidy(text: str) -> str:
    """Without stray spaces, or the apostrophe that keeps a spreadsheet from running a cell."""
    text = " ".join(text.translate(_INVISIBLE).split())
    return text[1:] if text.startswith("'") and FORMULA.match(text, 1) else text


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", tidy(text)).casefold()


@lru_cache(maxsize=2**16)
def name_key(name: str) -> str:
    """`Blood Pressure`, `blood_pressure` and ` BLOOD  PRESSURE` are one column."""
    return " ".join(_folded(name).replace("_", " ").split())


@lru_cache(maxsize=2**12)
def value_key(value: str) -> str:
    """`Male` and ` male` are one value. So are `1`, `1.0`, `yes` and `TRUE`."""
    key = _folded(value)
    if whole := re.fullmatch(r"([+-]?\d{1,18})([.,]0{0,2})?", key):
        return str(int(whole[1]))
    if re.fullmatch(r"[+-]?\d+[.,]\d{1,2}", key):
        return key.replace(",", ".").rstrip("0")
    key = re.sub(r"(?<=[^\W\d]{2})\.$", "", key)  # a full stop after a word
    return _TRUTH.get(key, key)


def quoted(value: str) -> str:
    return f"'{value}'" if len(value) <= 40 else f"'{value[:37]}...'"
