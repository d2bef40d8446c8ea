"""One column of a table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedcore.errors import BadData
from fedcore.tables.spelling import NO_NUMBER, NO_TEXT, quoted, tidy, value_key

Kind = Literal["number", "date", "text", "empty"]
Indices = NDArray[np.int64]
Floats = NDArray[np.floating[Any]]

HOLDS = {"number": "numbers", "date": "dates", "text": "text"}


class Levels(NamedTuple):
    """A column as categories. Each is given in its commonest spelling."""

    codes: Indices  # for each row; -1 if it has no value
    keys: list[str]
    spellings: list[str]


@dataclass(frozen=True)
class Column:
    """With `spellings`, `values` holds each row's place in them. Otherwise it holds the numbers themselves.

    A date is a number of days since 1970. A `problem` matters only if the column is used as numbers.
    """

    name: str
    kind: Kind
    values: NDArray[Any]
    spellings: NDArray[np.object_] | None = None
    meanings: Floats | None = None  # the number that each spelling stands for, or NaN
    problem: str | None = None

    @classmethod
    def of_text(cls, name: str, values: Sequence[str] | NDArray[Any]) -> "Column":
        spellings, places = np.unique(np.asarray(values, str), return_inverse=True)
        return cls(name, "text", places, spellings.astype(object), np.full(len(spellings), np.nan))

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Indices) -> "Column":
        values = self.values[rows]
        if self.spellings is None or self.meanings is None or len(self.spellings) < len(rows):
            return Column(self.name, self.kind, values, self.spellings, self.meanings, self.problem)
        used, places = np.unique(values, return_inverse=True)
        return replace(self, values=places, spellings=self.spellings[used], meanings=self.meanings[used])

    def numbers(self, kind: Kind = "number") -> Floats:
        """Every row's number, with NaN for a gap."""
        problem = self.problem
        if not problem and self.kind not in (kind, "empty"):
            strays = self._strays() if self.kind == "text" else self.levels().spellings
            if strays:
                found = f"{HOLDS[self.kind]}, such as {quoted(strays[0])},"
                problem = f"holds {found} where {HOLDS[kind]} are expected. Correct it"
        if problem:
            raise BadData(
                f"Column {quoted(self.name)} {problem}.",
                f"its column {quoted(self.name)} cannot be read as {HOLDS[kind]}",
            )
        return self.values if self.meanings is None else self.meanings[self.values]

    def _strays(self) -> list[str]:
        assert self.spellings is not None and self.meanings is not None
        return [text for text in self.spellings[np.isnan(self.meanings)] if text.lower() not in NO_NUMBER]

    def spelt(self) -> tuple[Indices, Sequence[str]]:
        """Each row's place in a list of spellings."""
        if self.spellings is not None:
            return self.values, self.spellings.tolist()
        numbers, places = np.unique(self.values, return_inverse=True)
        if self.kind == "date":
            return places, ["" if np.isnan(day) else str(np.datetime64(int(day), "D")) for day in numbers]
        return places, ["" if np.isnan(n) else np.format_float_positional(n, trim="-") for n in numbers]

    def levels(self) -> Levels:
        places, spellings = self.spelt()
        counts = np.bincount(places, minlength=len(spellings))
        gaps = NO_TEXT if self.kind == "text" else NO_NUMBER - {"none", "-", "unknown"}
        found: dict[str, int] = {}
        commonest: list[str] = []
        codes = np.full(len(spellings), -1)
        for place in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]:
            if (key := value_key(spellings[place])) not in gaps:
                if key not in found:
                    found[key] = len(commonest)
                    commonest.append(tidy(spellings[place]))
                codes[place] = found[key]
        return Levels(codes[places], list(found), commonest)

    def codes_in(self, known: Sequence[str]) -> Indices:
        """Each row's place among the known values: -1 for a gap, and -2 for any other value."""
        levels, place = self.levels(), {value_key(value): index for index, value in enumerate(known)}
        codes: Indices = np.array([*(place.get(key, -2) for key in levels.keys), -1])[levels.codes]
        return codes


def stacked(parts: Sequence[Column]) -> Column:
    """One column under another."""
    kinds = {part.kind for part in parts} - {"empty"}
    kind: Kind = "text" if len(kinds) > 1 else kinds.pop() if kinds else "empty"
    problem = next((part.problem for part in parts if part.problem), None)
    name = parts[0].name
    if kind != "text" and any(part.spellings is None for part in parts):
        numbers = [part.values if part.meanings is None else part.meanings[part.values] for part in parts]
        return Column(name, kind, np.concatenate(numbers), problem=problem)
    known: dict[str, int] = {}
    meanings: dict[str, float] = {}
    values = []
    for part in parts:
        places, spellings = part.spelt()
        codes = np.array([known.setdefault(text, len(known)) for text in spellings], np.int32)
        values.append(codes[places])
        meant = np.unique(part.values) if part.meanings is None else part.meanings
        meanings.update(zip(spellings, meant, strict=True))
    meant = np.array([meanings[text] for text in known], np.float64)
    return Column(name, kind, np.concatenate(values), np.array(list(known), object), meant, problem)
