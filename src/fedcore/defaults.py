"""Formats of data, and the settings that work for each untuned. docs/data.md gives what they reach."""

from typing import Any

TABLE = "table"
GENERATED = ("digits", "synthetic")

# A run whose rate decays also gets momentum at the server; see `server_step_for`.
_SETTLING = {"lr_decay": 1.0}
_TABLE = _SETTLING | {"lr": 0.05, "penalty": 5.0, "balance": 0.25}
_IMAGES = _SETTLING | {"model": "cnn", "lr": 0.02, "epochs": 1, "batch_size": 32}
_GRAPHS = _SETTLING | {"model": "gin", "rounds": 150, "lr": 0.01, "epochs": 1, "batch_size": 32}

DEFAULTS: dict[str, dict[str, Any]] = {
    "digits": {"lr": 0.25, "batch_size": 16},
    "synthetic": {"model": "linear", "lr": 0.01, "batch_size": 10},
    TABLE: _TABLE,
    "heart": _TABLE | {"model": "linear", "penalty": 10.0},
    "tcga": _TABLE | {"model": "linear", "penalty": 10.0},
    "cicids": _SETTLING | {"model": "mlp:layers=2", "rounds": 100, "lr": 0.05, "penalty": 1.0},
    "femnist": _IMAGES | {"rounds": 300, "per_round": 10, "batch_size": 20, "lr": 0.1},
    "medmnist": _IMAGES,
    "images": _IMAGES,
    "citation": {"model": "gcn", "lr": 1.0, "penalty": 1.0, "batch_size": 4096},
    "tu": _GRAPHS | {"lr": 0.03},
    "molecules": _GRAPHS,
}

# A barrier makes a larger cohort slower. Without one, more clients at once finish sooner.
WITHOUT_BARRIER: dict[str, dict[str, Any]] = {"femnist": {"per_round": 40, "rounds": 100, "lr": 0.12}}


def server_step_for(data_format: str, mode: str, rounds: int) -> str:
    """Momentum undoes most of the harm of sites that differ. A short run gets less, or it would overshoot."""
    momentum = min(0.9, round(1 - 8 / rounds, 2))
    if mode == "async":
        return "mix"
    if "lr_decay" not in DEFAULTS[data_format] or momentum <= 0:
        return "sgd"
    return f"sgd:momentum={momentum}" if mode == "sync" else "qhm"


def split_data(spec: str) -> tuple[str, str]:
    """The format in a --data value, and what follows it. A bare path is a table, or a folder of tables."""
    name, _, rest = spec.partition(":")
    return (name.strip().lower(), rest) if name.strip().lower() in DEFAULTS else (TABLE, spec)


def sites_bring_their_own(spec: str) -> bool:
    """A format without a path."""
    name, rest = split_data(spec)
    return name not in GENERATED and not rest
