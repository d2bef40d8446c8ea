"""Choosing which sites train next."""

from fedcore.selection.selector import SELECTORS, Selector
from fedcore.selection.site import Site

__all__ = ["SELECTORS", "Selector", "Site"]
