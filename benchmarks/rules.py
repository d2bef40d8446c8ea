"""Robust rules on 50 updates of 1M float32, with f = 10, beside Flower's and ByzFL's.

.venv/bin/python benchmarks/rules.py
"""

import json
import os
import re
import statistics
import subprocess
import sys
import time
import types
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

COUNT, SIZE, F, REPEATS, TURNS = 50, 10**6, 10, 5, 3
RULES = {
    "krum": ("flower", 3),
    "multi_krum": ("flower", 3),
    "trimmed_mean": ("peers", 2),
    "median": ("peers", 8),
    "bulyan": ("flower", 8),
}


def ours(rule, updates):
    import torch

    from fedcore import aggregation

    return partial(getattr(aggregation, rule), torch.from_numpy(updates), *[F] * (rule != "median"))


def flower(rule, updates):
    """What its strategies do with their replies. Its Bulyan selects only once."""
    from flwr.app import ArrayRecord, MetricRecord, RecordDict
    from flwr.serverapp.strategy.bulyan import aggregate_n_closest_weights
    from flwr.serverapp.strategy.multikrum import select_multikrum
    from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords

    replies = [RecordDict({"a": ArrayRecord([row]), "m": MetricRecord({"n": 1})}) for row in updates]

    def run():
        chosen = select_multikrum(
            replies, F, {"krum": 1, "multi_krum": COUNT - F, "bulyan": COUNT - 2 * F}[rule]
        )
        if rule != "bulyan":
            return aggregate_arrayrecords(chosen, "n").to_numpy_ndarrays()[0]
        arrays = [reply["a"].to_numpy_ndarrays() for reply in chosen]
        return aggregate_n_closest_weights(
            [np.median([a[0] for a in arrays], axis=0)], arrays, COUNT - 4 * F
        )[0]

    return run


def peers(rule, updates):
    package = types.ModuleType("byzfl")  # its own __init__ imports torchvision
    package.__path__ = find_spec("byzfl").submodule_search_locations
    sys.modules["byzfl"] = package
    from byzfl.aggregators import Median, TrMean

    return partial(Median() if rule == "median" else TrMean(F), updates)


def mebibytes(field):
    return int(re.search(field + r":\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(side, rule):
    updates = np.random.default_rng(0).standard_normal((COUNT, SIZE), np.float32)
    run, seconds = globals()[side](rule, updates), []
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    before = mebibytes("VmRSS")
    for _ in range(REPEATS):
        began = time.perf_counter()
        result = run()
        seconds.append(time.perf_counter() - began)
    print(
        json.dumps(
            [
                statistics.median(seconds),
                mebibytes("VmHWM") - before,
                float(np.abs(np.asarray(result)).mean()),
            ]
        )
    )


def rows():
    from harness import HERE, verdict

    yield ["Rule", "fedcore", "Peer", "Faster", "Target", "MiB beyond the input, fedcore / peer"]
    quiet = os.environ | {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
    for rule, (peer, target) in RULES.items():
        sides = {"ours": sys.executable, peer: HERE.parent / f".venv-{peer}/bin/python"}
        turns = [
            [
                json.loads(subprocess.check_output([python, __file__, side, rule], env=quiet))
                for side, python in sides.items()
            ]
            for _ in range(TURNS)
        ]
        own, theirs = np.median(turns, axis=0)
        if not np.isclose(own[2], theirs[2], rtol=1e-2):
            raise RuntimeError(f"The results of {rule} differ: {own[2]} and {theirs[2]}.")
        name, ratio = "Flower" if peer == "flower" else "ByzFL", theirs[0] / own[0]
        yield [
            f"`{rule}`",
            f"{own[0]:.3f} s",
            f"{name} {theirs[0]:.3f} s",
            f"{ratio:.1f}x",
            verdict(f"{target}x", ratio >= target),
            f"{own[1]:.0f} / {theirs[1]:.0f}",
        ]


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(*sys.argv[1:])
    else:
        import harness

        if "FEDCORE_ISOLATED" not in os.environ:
            harness.install_flower()
            harness.install_peers()
            harness.isolate()
        harness.markdown(rows())
