"""Client updates a second: `fedcore simulate` beside a plain loop, pfl and BlazeFL.

    .venv/bin/python benchmarks/simulation.py [WORKLOAD ...] [--repeats 3] [--femnist FOLDER]

The peers are installed into .venv-peers on first use. Everything runs in a network namespace with only
loopback. fedcore also validates each client before and after it trains, and logs each update.
"""

import argparse
import json
import os
import statistics
import subprocess

import pandas as pd
from harness import FEDCORE, HERE, install_peers, isolate, markdown, staged, verdict
from simulated import BATCH, CLIENTS, LR, ROWS, WORKLOADS, rows_of

PEERS = ("plain", "pfl", "blazefl")
TARGETS = {
    "small_mlp": ("MLP 78-64-32-15", 10, "the plain loop"),
    "large_mlp": ("MLP 784-128-62", 3, "the fastest"),
    "cnn": ("CNN, 20 clients a round", 2, "the fastest"),
}
LEAST_ACCURACY = 0.5


def run_fedcore(name):
    workload = WORKLOADS[name]
    with staged() as stage:
        inputs, labels = rows_of(workload, CLIENTS * ROWS * 10 // 8)  # a fifth is held out
        pd.DataFrame(inputs).rename(columns="x{:03}".format).assign(label=labels).to_parquet(
            stage.folder / "f.parquet"
        )
        options = {
            "data": "f.parquet",
            "target": "label",
            "model": "cnn" if name == "cnn" else f"{HERE / 'simulated.py'}:{name}",
            "method": "fedavg",
            "partition": "iid",
            "clients": CLIENTS,
            "per-round": workload.per_round,
            "rounds": workload.rounds,
            "lr": LR * workload.features / 64,  # a wide table's inputs are scaled down
            "lr-decay": 0,
            "penalty": 0,
            "epochs": 1,
            "batch-size": BATCH,
        }
        stage.finish(
            stage.start(*FEDCORE, "simulate", "--out=run", *(f"--{k}={v}" for k, v in options.items()))
        )
        summary = stage.summary()
        assert summary["accuracy"] > LEAST_ACCURACY, summary["accuracy"]
        assert {site["examples"] for site in summary["per_client"].values()} == {ROWS}
        return workload.per_round / summary["round_seconds"]


def run_femnist(folder, model):
    """Real writers of unequal size, 100 a round."""
    with staged() as stage:
        options = [
            f"--data=femnist:{folder}",
            f"--model={model}",
            "--per-round=100",
            "--rounds=8",
            "--lr=0.05",
        ]
        stage.finish(stage.start(*FEDCORE, "simulate", "--out=run", *options))
        summary = stage.summary()
        return 100 / summary["round_seconds"], statistics.fmean(
            s["examples"] for s in summary["per_client"].values()
        )


def run_peer(python, peer, name):
    output = subprocess.check_output(
        [python, HERE / "simulation_peers.py", peer, name], stderr=subprocess.DEVNULL
    )
    speed, accuracy = json.loads(output.splitlines()[-1])
    assert accuracy > LEAST_ACCURACY, (peer, accuracy)
    return speed


def rows(names, repeats, femnist):
    yield ["Model", "fedcore", "Plain loop", "pfl 0.6", "BlazeFL 2.0, threads", "Ratio", "Target"]
    python = HERE.parent / ".venv-peers/bin/python"
    for name in names:
        runs = [[run_fedcore(name), *(run_peer(python, p, name) for p in PEERS)] for _ in range(repeats)]
        speeds, (title, target, rival) = list(map(statistics.median, zip(*runs, strict=True))), TARGETS[name]
        ratio = speeds[0] / (max(speeds[1:]) if rival == "the fastest" else speeds[1])
        yield [
            title,
            *(f"{s:,.0f}" for s in speeds),
            f"{ratio:.1f}x {rival}",
            verdict(f"{target}x", ratio >= target),
        ]
    for model in ("mlp", "cnn") if femnist else ():
        speed, size = run_femnist(femnist, model)
        yield [f"FEMNIST's writers, {size:.0f} rows on average: `{model}`", f"{speed:,.0f}", *[""] * 5]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3, help="runs of each, taken in turn")
    parser.add_argument("--femnist", type=os.path.abspath, metavar="FOLDER", help="also time its writers")
    options = parser.parse_args()
    if "FEDCORE_ISOLATED" not in os.environ:
        install_peers()
        isolate()
    markdown(rows(options.workloads, options.repeats, options.femnist))


if __name__ == "__main__":
    main()
