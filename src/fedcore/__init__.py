"""fedcore: sites that cannot pool their data train one model together."""

import importlib
from typing import TYPE_CHECKING

from fedcore.errors import FedcoreError

if TYPE_CHECKING:
    from fedcore.api import simulate
    from fedcore.launch.external import join
    from fedcore.predicting import load

__all__ = ["FedcoreError", "join", "load", "simulate"]

# Importing torch takes seconds, which `fedcore --help` should not pay.
_HOMES = {"join": "fedcore.launch.external", "load": "fedcore.predicting", "simulate": "fedcore.api"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'fedcore' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
