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
from harness import FEDCORE, HERE, install_peers, isolate, staged
from simulated import BATCH, CLIENTS, LR, ROWS, WORKLOADS, rows_of

PEERS = ("plain", "pfl", "blazefl")
TARGETS = {"small_mlp": "10x the plain loop", "large_mlp": "3x the fastest", "cnn": "2x the fastest"}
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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3, help="runs of each, taken in turn")
    parser.add_argument("--femnist", type=os.path.abspath, metavar="FOLDER", help="also time its writers")
    options = parser.parse_args()
    if "FEDCORE_ISOLATED" not in os.environ:
        install_peers()
        isolate()
    print("workload   fedcore    plain      pfl  BlazeFL  over plain  over fastest (range)  target")
    for name in options.workloads:
        python = HERE.parent / ".venv-peers/bin/python"
        runs = [
            [run_fedcore(name), *(run_peer(python, p, name) for p in PEERS)] for _ in range(options.repeats)
        ]
        speeds = "".join(f"{statistics.median(column):9.0f}" for column in zip(*runs, strict=True))
        over_plain = statistics.median(ours / plain for ours, plain, *_ in runs)
        ratios = [ours / max(others) for ours, *others in runs]
        spread = f"{statistics.median(ratios):.1f}x ({min(ratios):.1f}-{max(ratios):.1f})"
        print(f"{name:9}{speeds}  {over_plain:9.1f}x  {spread:20}  {TARGETS[name]}", flush=True)
    for model in ("mlp", "cnn") if options.femnist else ():
        speed, rows = run_femnist(options.femnist, model)
        print(f"femnist {model} {speed:6.0f}  ({rows:.0f} rows a writer)")


if __name__ == "__main__":
    main()
