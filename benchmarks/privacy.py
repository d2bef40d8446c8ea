"""What privacy costs in accuracy and time, and its accounting beside dp-accounting's.

.venv/bin/python benchmarks/privacy.py FOLDER [accounting] [heart] [accuracy] [rounds] [flower] [--seeds 5]
"""

import itertools
import json
import os
import statistics
import subprocess

import pandas
from harness import HERE, install_beside, install_flower, isolate, print_tables, simulated, spread, staged
from rounds import FLOWER_PYTHON, QUIET, run_fedcore
from workloads import STEP

from fedcore.privacy.accounting import MOST_EXACT_ORDER, ORDERS, epsilon_of, exact_multiplier
from fedcore.privacy.promises import Scheme
from fedcore.secure.graph import degree, threshold_for

FLAMBY = {1: 0.685, 5: 0.704, 10: 0.700}
SECURE = "--secure-aggregation"


def accounting(folder, seeds):
    yield ["Accounting", "Cases", "Largest relative difference"]
    grid = list(itertools.product([10, 100, 2000], [20, 1000], [0.7, 1, 2, 5], [1e-5, 1e-8]))
    for sampling in ("poisson", "fixed", None, "exact"):
        if sampling == "exact":
            ours, deltas = zip(*itertools.product([0.1, 1, 8, 50], [1e-3, 1e-5, 1e-8]), strict=True)
            cases = [[0, 0, 1, exact_multiplier(*own), own[1]] for own in zip(ours, deltas, strict=True)]
        else:
            ours = [epsilon_of(Scheme(sampling, m / 10_000, t, z).rdp(t), delta) for m, t, z, delta in grid]
            cases = [[10_000, *case] for case in grid]
        orders = (ORDERS[ORDERS <= MOST_EXACT_ORDER] if sampling == "fixed" else ORDERS).tolist()
        command = [HERE.parent / ".venv-oracle/bin/python", HERE / "oracle.py"]
        asked = json.dumps([[sampling, *case, orders] for case in cases])
        theirs = json.loads(subprocess.check_output(command, input=asked, text=True))
        worst = max(abs(a / b - 1) for a, b in zip(ours, theirs, strict=True))
        yield [sampling or "no sampling", str(len(cases)), f"{worst:.0e}"]


def heart(folder, seeds):
    yield ["Epsilon", "Mean over sites", "FLamby", "All test rows"]
    for epsilon, theirs in FLAMBY.items():
        options = {"data": f"heart:{folder}/heart_disease", "dp": f"record:epsilon={epsilon},delta=1e-4"}
        runs = simulated(**options, seeds=seeds).summaries
        means = [statistics.fmean(own["accuracy"] for own in run["per_client"].values()) for run in runs]
        pooled = pandas.Series([run["accuracy"] for run in runs])
        yield [str(epsilon), spread(pandas.Series(means)), f"{theirs:.3f}", spread(pooled)]


def accuracy(folder, seeds):
    femnist = {"data": f"femnist:{folder}/femnist", "model": "mlp:hidden=64"}
    loans = {"data": f"{folder}/tabular/loans_full_schema.csv.gz", "target": "interest_rate", "clients": 4}
    loans |= {"drop": ["grade", "sub_grade"], "partition": "iid"}
    crowd = femnist | {"partition": "iid", "clients": 3000, "per_round": 300, "rounds": 50}
    sets = {
        "Digits, 10 sites": ({}, ["record", "central", "local"]),
        "CICIDS2017": ({"data": f"cicids:{folder}/cicids2017/native"}, ["record"]),
        "Loans, 4 sites, R²": (loans, ["record"]),
        "FEMNIST, 30 of 300": (femnist | {"per_round": 30, "rounds": 100}, ["central"]),
        "FEMNIST dealt to 3,000, 300 at once": (crowd, ["central", "local"]),
    }
    kinds = ["record", "central", "local"]
    yield ["Set", "No privacy", *(f"`{kind}`" for kind in kinds)]
    for name, (options, tried) in sets.items():
        row = [name]
        for kind in [None, *kinds]:
            runs = kind in (None, *tried) and simulated(
                **options, dp=kind and f"{kind}:epsilon=8", seeds=min(seeds, 2)
            )
            row.append(f"{statistics.fmean(run[run['score']] for run in runs.summaries):.3f}" if runs else "")
        yield row


def rounds(folder, seeds):
    options = {"Secure": SECURE, "Ledger": "--ledger"}
    yield ["Sites and weights", "Plain", *options]
    for label, name in {"10, 1M": "million", "100, 100k": "many-briefly"}.items():
        times = [[run_fedcore(name, *own)[0] for own in [(), *zip(options.values())]] for _ in range(3)]
        plain, *others = map(statistics.median, zip(*times, strict=True))
        yield [
            label,
            f"{1000 * plain:.0f} ms",
            *(f"{1000 * own:,.0f} ms, {own / plain:.1f}x" for own in others),
        ]


def flower(folder, seeds):
    """First with as many neighbours as we have, and then with few, which would not bear such losses."""
    yield ["Flower's shares and threshold", "Flower", "fedcore", "Faster"]
    neighbours, ours = degree(100, 3), run_fedcore("many-briefly", SECURE)[0]
    for shares, threshold in [(neighbours + 1, threshold_for(neighbours, 3)), (15, 8)]:
        with staged() as stage, (stage.folder / "result").open("w+") as output:
            peer = [FLOWER_PYTHON, HERE / "flower_secure.py", "many-briefly", shares, threshold]
            stage.finish(stage.start(*peer, stdout=output, **QUIET))
            output.seek(0)
            if abs((result := json.load(output))["step"] / STEP - 1) > 0.05:
                raise RuntimeError(f"Flower's model moved by {result['step']} in a round.")
        theirs = result["seconds"]
        yield [f"{shares}, {threshold}", f"{theirs:.1f} s", f"{ours:.2f} s", f"{theirs / ours:.1f}x"]


if __name__ == "__main__":
    if "FEDCORE_ISOLATED" not in os.environ:
        install_flower()
        install_beside("oracle", ["dp-accounting==0.7.0"])
        isolate()
    print_tables(__doc__, [accounting, heart, accuracy, rounds, flower], seeds=5)
