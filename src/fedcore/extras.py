"""Optional dependencies."""

import importlib.util
import shlex
import sys
from importlib.metadata import requires

from fedcore.errors import Refused

MODULES = {
    "graph": ["torch_geometric"],
    "molecules": ["torch_geometric", "rdkit"],
    "tensorboard": ["tensorboard"],
    "cluster": ["distributed"],
}


def require(extra: str) -> None:
    if missing := [module for module in MODULES[extra] if not importlib.util.find_spec(module)]:
        marker = f"; extra == '{extra}'"
        wanted = [own.removesuffix(marker) for own in requires("fedcore") or () if own.endswith(marker)]
        command = shlex.join([sys.executable, "-m", "pip", "install", *wanted])
        raise Refused(f"This needs {missing[0]}, from fedcore's extra `{extra}`. Run: {command}")
