"""Formats of data, and the settings that work for each untuned. docs/data.md gives what they reach."""

from collections.abc import Mapping
from typing import Any

TABLE = "table"
GENERATED = ("digits", "synthetic")
PUBLICLY_ENCODED = (*GENERATED, "femnist", "heart")
BY_RECORD = ("record", "mapa")
FEWEST_IN_A_SUM = 3  # from a secure sum of two, each site could work out the other's part

EQUAL_MEAN = "fedavg:by_size=false"
# Where no weights travel, the server takes the exact mean of what does.
KNOWLEDGE_ONLY = {"mode": "sync", "aggregator": EQUAL_MEAN, "server_step": "sgd", "codec": None}
PERSONAL = ("finetune", "fedbn", "fedrep", "ditto", "pfedme", "per-fedavg", "fedrod", "fedproto", "fedmd")

# A run whose rate decays also gets momentum at the server; see `completion.py`.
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


def suited_to(data_format: str, mode: str, aggregator: str, dp: str | None) -> dict[str, Any]:
    suited = _suited_to_mode(data_format, mode, aggregator)
    if name_in(dp or "") not in BY_RECORD:
        return suited
    # Every step costs privacy and adds noise, so they are few and large. Clipping keeps them safe.
    rounds = {} if "per_round" in suited else {"rounds": 25}
    return suited | _SETTLING | {"lr": 0.5, "batch_size": None} | rounds


def _suited_to_mode(data_format: str, mode: str, aggregator: str) -> dict[str, Any]:
    """A barrier makes a larger cohort slower. Without one, more of FEMNIST's many writers finish sooner."""
    if data_format != "femnist" or mode == "sync":
        return DEFAULTS[data_format]
    return DEFAULTS[data_format] | {
        "per_round": 40,
        "rounds": 100,
        "lr": 0.15 if is_fair(aggregator) else 0.12,
    }


def suited_to_vertical(method: str, optimizer: str | None) -> dict[str, Any]:
    name = name_in(method)
    is_linear = name in ("vfb2", "afsgd-vp")
    optimizer = optimizer or ("sgd" if is_linear else "adam")
    return _TABLE | {
        "mode": "sync" if name == "split" else "async",
        "model": "linear" if is_linear else "mlp:hidden=64",
        "optimizer": optimizer,
        "lr": 0.003 if optimizer == "adam" else 0.1,
        "rounds": 30,
        "server_step": "sgd",
        "baseline": True,
    }


def is_fair(aggregator: str) -> bool:
    return name_in(aggregator) == "fair"


def name_in(spec: str) -> str:
    return spec.rpartition("+")[2].partition(":")[0].strip()


WITH_EVERY_SITE = ("full", "safa")  # selectors

# What a piece needs around it, unless the job says otherwise. Each sees what those before it have set.
_OWN_STEP = {"server_step": "sgd"}  # it gives a whole step or a whole model, which momentum would overshoot
_PACED = _OWN_STEP | {"mode": "semi-async", "aggregator": "fedavg"}
_IMPLIED: dict[tuple[str, str], dict[str, Any]] = {
    ("selector", "safa"): _PACED | {"max_staleness": 5},
    ("selector", "fedat"): _PACED | {"staleness": "constant"},
    ("selector", "compass"): _PACED,
    ("selector", "csafl"): _PACED | {"baseline": True},
    ("selector", "clusterfl"): _OWN_STEP | {"local": "anchored"},
    ("aggregator", "clusters"): _OWN_STEP | {"baseline": True},
    ("aggregator", "fedamp"): _OWN_STEP | {"local": "anchored"},
    **{("local", name): {"baseline": True} for name in (*PERSONAL, "anchored")},
    **{("local", name): KNOWLEDGE_ONLY | {"baseline": True} for name in ("fedproto", "fedmd")},
    ("local", "feddf"): _OWN_STEP,
    ("local", "scaffold"): {"aggregator": EQUAL_MEAN},
    ("codec", "sign"): {"aggregator": "vote"},
    ("codec", "sketch"): _OWN_STEP | {"aggregator": "fedavg"},
    ("dp", "central"): {"aggregator": "fedavg"},
    ("secure_aggregation", "True"): {"aggregator": "fedavg"},
    ("keep_updates", "True"): {"ledger": True},
    **{
        ("aggregator", name): _OWN_STEP
        for name in ("vote", "age", "temporal", "dvw", "ca2fl", "stale-weight", "shares", "dual")
    },
}


def implied_by(given: Mapping[str, Any]) -> dict[str, Any]:
    def named(option: str) -> str:
        return name_in(str({**implied, **given}.get(option)))

    implied: dict[str, Any] = {}
    for (option, name), settings in _IMPLIED.items():
        if named(option) == name:
            implied = settings | implied
    if given.get("model") == "external":  # such sites run no local rule, and are not scored
        implied = {option: value for option, value in implied.items() if option not in ("local", "baseline")}
    if given.get("dp") or given.get("secure_aggregation"):  # a site's own scores stay with it
        implied.pop("baseline", None)
    # Whoever chooses a discount or the blend of whole models wants just that, with no correction on top.
    if (
        named("mode") in ("semi-async", "async")
        and "staleness" not in given
        and named("server_step") != "mix"
    ):
        implied = {"aggregator": "fair"} | implied
    return implied


def turns_for(local: str, suited: Mapping[str, Any], clients: int) -> dict[str, int]:
    """A model that only its own site trains needs more turns than a small cohort would give it."""
    is_own = name_in(local) in ("anchored", "fedproto", "fedmd")
    return {"per_round": clients, "rounds": 20} if is_own and "per_round" in suited else {}


def model_for(local: str, usual: str) -> str:
    """The data's usual model, with the layers that a local rule keeps at the sites."""
    if name_in(local) == "fedbn" and name_in(usual) in ("linear", "mlp", "cnn"):
        return f"{usual}{',' if ':' in usual else ':'}norm=true"
    return "mlp" if usual == "linear" and name_in(local) in ("fedrep", "fedproto") else usual


def usual_buffer(per_round: int) -> int:
    return max(2, min(10, per_round // 2))  # FedBuff recommends 10


def split_data(spec: str) -> tuple[str, str]:
    """The format in a --data value, and what follows it. A bare path is a table, or a folder of tables."""
    name, _, rest = spec.partition(":")
    return (name.strip().lower(), rest) if name.strip().lower() in DEFAULTS else (TABLE, spec)


def sites_bring_their_own(spec: str) -> bool:
    """A format without a path."""
    name, rest = split_data(spec)
    return name not in GENERATED and not rest
