"""A round over TLS: fedcore with its defaults, beside Flower's fastest path.

    .venv/bin/python benchmarks/rounds.py [WORKLOAD ...] [--repeats 3]

A third column, from bare_tls.py, shows what TLS alone costs on this machine. Flower is installed into
.venv-flower on first use. Everything runs in a network namespace with only loopback.
"""

import argparse
import itertools
import json
import os
import statistics
import sys

from harness import HERE, check_moved, install_flower, isolate, model_extremes, staged
from workloads import STEP, WARM_UP_ROUNDS, WORKLOADS

FLOWER_PYTHON = HERE.parent / ".venv-flower/bin/python"
QUIET = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
TARGETS = {"large": "5x, 650 MiB", "large-30": "650 MiB", "many": "4x"}


def median_round(ends):
    return statistics.median(b - a for a, b in itertools.pairwise(ends[WARM_UP_ROUNDS - 1 :]))


def checked_round(output, workload):
    """The median round of a peer that has printed its result into `output`."""
    output.seek(0)
    result = json.load(output)
    check_moved(result["extremes"], workload.rounds * STEP)
    return median_round(result["ends"])


def run_fedcore(name, *options):
    workload = WORKLOADS[name]
    with staged() as stage:
        stage.certify(range(1, workload.clients + 1))
        server = stage.serve(
            "--model", "external", "--clients", workload.clients, "--rounds", workload.rounds, *options
        )
        clients = [
            stage.start(sys.executable, HERE / "fedcore_clients.py", name, process, stage.port, "certs")
            for process in range(workload.processes)
        ]
        peak = stage.finish(server)
        for client in clients:
            stage.finish(client)
        if stage.summary()["updates"] != workload.clients * workload.rounds:
            raise RuntimeError("Some updates did not count.")
        check_moved(model_extremes(stage.folder / "run/model.safetensors"), workload.rounds * STEP)
        return median_round([event["time"] for event in stage.events("round")]), peak


def run_flower(name):
    workload = WORKLOADS[name]
    with staged() as stage, (stage.folder / "result").open("w+") as output:
        stage.certify([1])
        peer = [FLOWER_PYTHON, HERE / "flower_peer.py", name]
        server = stage.start(*peer, "server", stage.port, "certs", stdout=output, **QUIET)
        stage.wait_for_port()
        for process in range(workload.processes):
            stage.start(*peer, process, stage.port, "certs", **QUIET)
        peak = stage.finish(server)
        return checked_round(output, workload), peak


def run_bare(name):
    workload = WORKLOADS[name]
    with staged() as stage, (stage.folder / "result").open("w+") as output:
        stage.certify([1])
        stage.finish(stage.start(sys.executable, HERE / "bare_tls.py", name, "certs", stdout=output))
        return checked_round(output, workload)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(TARGETS), help=", ".join(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3, help="runs of each, taken in turn")
    options = parser.parse_args()
    if "FEDCORE_ISOLATED" not in os.environ:
        install_flower()
        isolate()
    print("workload   fedcore s  Flower s  faster (range)     bare TLS s  fedcore MiB  Flower MiB  target")
    for name in options.workloads:
        pairs = [(*run_fedcore(name), *run_flower(name), run_bare(name)) for _ in range(options.repeats)]
        ours, our_peaks, theirs, their_peaks, bare = zip(*pairs, strict=True)
        ratios = [flower / fedcore for fedcore, flower in zip(ours, theirs, strict=True)]
        spread = f"{statistics.median(ratios):.1f}x ({min(ratios):.1f}-{max(ratios):.1f})"
        print(
            f"{name:10} {statistics.median(ours):9.4f} {statistics.median(theirs):9.4f}  {spread:18} "
            f"{statistics.median(bare):10.4f} {max(our_peaks):12.0f} "
            f"{max(their_peaks):11.0f}  {TARGETS.get(name, '2x')}",
            flush=True,
        )


if __name__ == "__main__":
    main()
