from typing import NamedTuple

import numpy as np

from fedcore.tables.column import Floats, Indices

FIRST, SECOND = 0, 1


class TwoWays(NamedTuple):
    """Texts as read by either of two conventions, with NaN where one cannot be read so."""

    first: Floats
    second: Floats

    def unreadable(self) -> np.ndarray[tuple[int, ...], np.dtype[np.bool_]]:
        return np.isnan(self.first) & np.isnan(self.second)

    def evidence(self) -> set[int]:
        """The conventions that some text proves."""
        return {way for way in (FIRST, SECOND) if (np.isnan(self[1 - way]) & ~np.isnan(self[way])).any()}

    def ambiguous(self) -> Indices:
        """The places of texts such as 1,234 or 01/02/2024."""
        return np.flatnonzero(np.abs(self.first - self.second) > 0)

    def read(self, ways: set[int]) -> Floats:
        way = SECOND if ways == {SECOND} else FIRST
        return np.where(np.isnan(self[way]), self[1 - way], self[way])
