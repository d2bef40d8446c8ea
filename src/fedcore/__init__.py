"""fedcore: sites that cannot pool their data train one model together."""

from typing import TYPE_CHECKING

from fedcore.errors import FedcoreError

if TYPE_CHECKING:
    from fedcore.launch.external import join

__all__ = ["FedcoreError", "join"]


def __getattr__(name: str) -> object:
    # Importing torch takes seconds, which `fedcore --help` should not pay.
    if name == "join":
        from fedcore.launch.external import join

        return join
    raise AttributeError(f"module 'fedcore' has no attribute {name!r}")
