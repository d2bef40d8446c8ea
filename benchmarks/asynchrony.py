"""The asynchronous family, in virtual time.

.venv/bin/python benchmarks/asynchrony.py DATA_FOLDER [methods] [against_sync] [slow_classes] [--seeds 2]
"""

import math

from harness import print_tables, spread
from watching import watched_all

SPREADS = {"mild": "lognormal:sigma=0.5", "severe": "lognormal:sigma=1.5"}
PRESETS = [
    *("fedbuff", "fedasync", "semisync", "safa", "fedat", "fedcompass", "age-aware", "temporal", "layerwise"),
    *("dual", "dvw", "aso-fed", "dc-asgd", "ca2fl", "fedstaleweight", "branches"),
]
SEMISYNC_ROUNDS = 10  # its fast sites do up to a hundred epochs in each


def femnist(folder):
    return {"data": f"femnist:{folder}/femnist", "per_round": 40, "rounds": 100}


def cicids(folder):
    data = f"cicids:{folder}/cicids2017/native"
    return {"data": data, "clients": 20, "per_round": 20, "partition": "dirichlet:alpha=0.5", "rounds": 100}


def methods(folder, seeds):
    sets = {
        "FEMNIST": femnist(folder) | {"model": "mlp:hidden=64", "lr": 0.2, "goal": 0.5},
        "CICIDS2017": cicids(folder) | {"goal": 0.96},
    }
    figures = ["MB", "Accuracy", "Slow sites"]
    yield ["Set", "Method", "Mild: seconds", *figures, "Severe: seconds", *figures]
    for name, common in sets.items():
        cohort = common["per_round"]
        rows = {"Sync": {}, "Sync, the first 75%": {"buffer": cohort * 3 // 4}}
        rows |= {"**Semi-async**": {"mode": "semi-async"}, "**Async**": {"mode": "async"}}
        rows |= {f"`{preset}`": {"method": preset} for preset in PRESETS}
        rows["`semisync`"] |= {"rounds": SEMISYNC_ROUNDS}
        rows["`safa`"] |= {"per_round": None, "rounds": math.ceil(100 * cohort / common.get("clients", 300))}
        cells = [common | own | {"speeds": speeds} for own in rows.values() for speeds in SPREADS.values()]
        frames = watched_all(cells, seeds)
        for number, label in enumerate(rows):
            yield [name * (not number), label, *(cell for _ in SPREADS for cell in _figures(next(frames)))]


def _figures(runs):
    reached = runs.to_goal.notna().all()
    return [
        f"{runs.to_goal.mean():.2f}" if reached else "never",
        f"{runs.bytes_to_goal.mean() / 1e6:,.0f}" if reached else "",
        f"{runs.accuracy.mean():.3f}",
        f"{runs.slow.mean():.3f}",
    ]


def against_sync(folder, seeds):
    """Sync gets the best of its tunings on these very seeds, and as many sites at once."""
    sets = {
        "FEMNIST, `cnn`, 0.80": (
            femnist(folder) | {"goal": 0.8},
            [
                {"lr": 0.25, "server_step": "sgd:momentum=0.8"},
                {"lr": 0.12, "server_step": "sgd:momentum=0.8,lr=2.5"},
            ],
        ),
        "CICIDS2017, 0.96": (
            cicids(folder) | {"goal": 0.96},
            [{"lr": lr, "server_step": f"sgd:momentum={m}"} for lr in (0.05, 0.15, 0.3) for m in (0.5, 0.9)],
        ),
    }
    yield [
        "Set and goal",
        "Speeds",
        "Semi-async, s",
        "Sync, first 75%",
        "Sooner",
        "Sync, first half",
        "Sooner",
        "Semi-async with `balanced`",
    ]
    for name, (common, tunings) in sets.items():
        for label, speeds in SPREADS.items():
            run = common | {"speeds": speeds, "stop": True}
            buffers = [common["per_round"] * 3 // 4, common["per_round"] // 2]
            cells = [run | own | {"buffer": buffer} for buffer in buffers for own in tunings]
            default = run | {"mode": "semi-async"}
            cells = [default, default | {"selector": "balanced"}, *cells]
            ours, balanced, *times = (
                runs.to_goal.fillna(math.inf).mean() for runs in watched_all(cells, seeds)
            )
            best = [min(times[: len(tunings)]), min(times[len(tunings) :])]
            sync = (cell for own in best for cell in (f"{own:.2f}", f"{own / ours:.1f}x"))
            yield [name, label, f"{ours:.2f}", *sync, f"{balanced:.2f}"]


def slow_classes(folder, seeds):
    """Each mode gets as many rounds as fit in the time that sync takes."""
    skew = {"partition": "exclusive", "speeds": "stragglers"}
    sets = {
        "Digits": {"data": "digits"},
        "Heart Disease": {"data": f"heart:{folder}/heart_disease", "clients": 10},
        "CICIDS2017": {"data": cicids(folder)["data"], "clients": 10, "rounds": 40},
        "FEMNIST, 40 of 300": femnist(folder)
        | {"model": "mlp:hidden=64", "clients": 300, "rounds": 60, "lr": 0.2},
    }
    others = [{"mode": "semi-async"}, {"mode": "async"}, {"method": "fedbuff"}, {"method": "fedasync"}]
    yield ["Set", "Sync", "Semi-async", "Async", "`fedbuff`", "`fedasync`", "Semi-async, equal rounds"]
    for name, own in sets.items():
        (sync,) = watched_all([common := skew | own], seeds)
        trials = list(watched_all([common | other for other in others[:2]], seeds))
        fit = [int((t.rounds * sync.virtual_seconds / t.virtual_seconds).min()) for t in trials] * 2
        cells = [common | other | {"rounds": rounds} for other, rounds in zip(others, fit, strict=True)]
        yield [name, *(spread(runs.slow) for runs in [sync, *watched_all(cells, seeds), trials[0]])]


if __name__ == "__main__":
    print_tables(__doc__, [methods, against_sync, slow_classes], seeds=2)
