"""Published methods, as presets of the other options."""

from typing import Any

from fedcore.defaults import PERSONAL

POOLED = "pooled"
ONE_PARTY = (POOLED, "local")  # in vertical learning: with all the columns, or with only the holder's

_FEDAVG = {"mode": "sync", "aggregator": "fedavg", "server_step": "sgd", "local": "plain"}
_UNDAMPED = {"mode": "async", "staleness": "constant", "server_step": "sgd"}

METHODS: dict[str, dict[str, Any]] = {
    "fedavg": _FEDAVG,
    "iflf": {"aggregator": "iflf", "server_step": "sgd", "modulation": "variance", "explain": True},
    "fedprox": {"server_step": "sgd", "local": "prox:mu=0.01", "partial_work": True},
    "fedavgm": {"server_step": "sgd:momentum=0.9"},
    "fedadam": {"server_step": "adam"},
    "fedyogi": {"server_step": "yogi"},
    "fedadagrad": {"server_step": "adagrad"},
    "fedasync": {"mode": "async", "server_step": "mix:alpha=0.6", "local": "prox:mu=0.005"},
    "fedbuff": {"mode": "semi-async", "aggregator": "fedavg:by_size=false", "server_step": "sgd"},
    "semisync": _FEDAVG | {"selector": "semisync"},
    "safa": {"selector": "safa"},
    "fedat": {"selector": "fedat", "local": "prox:mu=0.4", "codec": "polyline"},
    "fedcompass": {"selector": "compass", "aggregator": "shares:by_size=false", "server_step": "sgd:lr=0.9"},
    "age-aware": {"mode": "semi-async", "aggregator": "age"},
    "temporal": {"mode": "sync", "aggregator": "temporal"},
    "layerwise": {"mode": "sync", "aggregator": "temporal", "split": "layerwise"},
    "dual": _UNDAMPED | {"aggregator": "dual"},
    "dvw": {"aggregator": "dvw"},
    "aso-fed": _UNDAMPED | {"aggregator": "shares", "local": "aso", "selector": "by-delay"},
    "dc-asgd": _UNDAMPED | {"aggregator": "taylor+shares:by_size=false"},
    "ca2fl": {"mode": "semi-async", "aggregator": "ca2fl"},
    "fedstaleweight": {"mode": "semi-async", "aggregator": "stale-weight"},
    "branches": {"mode": "async", "server_step": "mix:alpha=0.6", "split": "branches"},
    "fedpaq": _FEDAVG | {"aggregator": "fedavg:by_size=false", "codec": "qsgd"},
    "fetchsgd": _FEDAVG | {"codec": "sketch", "epochs": 1, "batch_size": 2**31},
    "signsgd": {"mode": "sync", "codec": "sign", "epochs": 1, "batch_size": 2**31},
    **{name: _FEDAVG | {"local": name} for name in ("fednova", "feddf")},
    "scaffold": _FEDAVG | {"local": "scaffold", "aggregator": "fedavg:by_size=false"},
    **{name: {"local": name} for name in PERSONAL},
    "fedamp": {"aggregator": "fedamp"},
    "clustered": {"aggregator": "clusters"},
    "clusterfl": {"selector": "clusterfl"},
    "csafl": {"selector": "csafl"},
    **{name: {"vertical": name} for name in ("split", "vafl", "cascade", "vfb2", "afsgd-vp")},
    POOLED: {"mode": "sync", "selector": "first"},
    "local": {"mode": "sync", "local": "alone"},
}
