"""A selector of one's own: fedcore simulate --selector examples/own_selector.py:InTurn --per-round 3"""

from fedcore.selection import Selector


class InTurn(Selector):
    """The sites that have given the fewest updates go next."""

    def choose(self, candidates, count, random):
        return sorted(candidates, key=lambda site: site.updates)[:count]
