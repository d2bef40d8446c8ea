"""Virtual time: a queue of things that will happen."""

import heapq
import itertools
from collections.abc import Callable
from typing import Any


class Clock:
    """Things that happen at the same moment do so in the order in which they were planned."""

    def __init__(self) -> None:
        self.now = 0.0
        self._planned: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._numbers = itertools.count()

    def at(self, time: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._planned, (time, next(self._numbers), action, arguments))

    @property
    def is_empty(self) -> bool:
        return not self._planned

    def has_anything_by(self, time: float) -> bool:
        return bool(self._planned) and self._planned[0][0] <= time

    def advance(self) -> None:
        time, _, action, arguments = heapq.heappop(self._planned)
        self.now = max(self.now, time)
        action(*arguments)
