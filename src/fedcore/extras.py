"""Optional dependencies."""

import importlib.util

from fedcore.errors import Refused

MODULES = {
    "graph": ["torch_geometric"],
    "molecules": ["torch_geometric", "rdkit"],
    "tensorboard": ["tensorboard"],
    "cluster": ["distributed"],
}


def require(extra: str) -> None:
    if missing := [module for module in MODULES[extra] if not importlib.util.find_spec(module)]:
        raise Refused(
            f"This needs {missing[0]}. In fedcore's checkout, run `bin/setup {extra}`, "
            f"or in an environment of your own `pip install '.[{extra}]'`."
        )
