from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any

from fedcore.selection import Site
from fedcore.text import natural_order


class FreeSites(Sequence[Site]):
    """The sites that can take a task, always in order of id, so that no draw depends on who answered first.

    A selector reads it in place: drawing a few from many costs no more than drawing them from few.
    """

    def __init__(self) -> None:
        self._keys: list[tuple[bool, int, str]] = []
        self._sites: list[Site] = []
        self.ids: set[str] = set()

    def __len__(self) -> int:
        return len(self._sites)

    def __getitem__(self, index: Any) -> Any:
        return self._sites[index]

    def __iter__(self) -> Iterator[Site]:
        return iter(self._sites)

    def add(self, site: Site) -> None:
        if site.id not in self.ids:
            self.ids.add(site.id)
            place = bisect_left(self._keys, key := natural_order(site.id))
            self._keys.insert(place, key)
            self._sites.insert(place, site)

    def discard(self, site_id: str) -> None:
        if site_id in self.ids:
            self.ids.remove(site_id)
            place = bisect_left(self._keys, natural_order(site_id))
            del self._keys[place], self._sites[place]
