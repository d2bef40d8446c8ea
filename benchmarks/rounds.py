"""A round over TLS: fedcore with its defaults, beside Flower's fastest path.

    .venv/bin/python benchmarks/rounds.py [WORKLOAD ...] [--repeats 3]

A third column, from bare_tls.py, shows what TLS alone costs on this machine. Flower is installed into
.venv-flower on first use. Everything runs in a network namespace with only loopback.
"""

import argparse
import itertools
import json
import math
import os
import statistics
import sys

from harness import HERE, check_moved, install_flower, isolate, markdown, model_extremes, staged, verdict
from workloads import STEP, WARM_UP_ROUNDS, WORKLOADS

FLOWER_PYTHON = HERE.parent / ".venv-flower/bin/python"
QUIET = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
TARGETS = {"large": 5, "large-30": 5, "many": 4, "tensors": 2, "tiny": 2}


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


def rows(names, repeats):
    sides = ["fedcore", "Flower", "Faster", "Target", "Bare TLS", "Server MiB, fedcore / Flower"]
    yield ["Workload", "Sites / processes", "Weights / tensors", *sides]
    for name in names:
        runs = [(*run_fedcore(name), *run_flower(name), run_bare(name)) for _ in range(repeats)]
        ours, our_peak, theirs, their_peak, bare = map(statistics.median, zip(*runs, strict=True))
        workload, target = WORKLOADS[name], TARGETS.get(name, 2)
        yield [
            f"`{name}`",
            f"{workload.clients} / {workload.processes}",
            f"{sum(map(math.prod, workload.shapes)):,} / {len(workload.shapes):,}",
            *map(duration, (ours, theirs)),
            f"{theirs / ours:.1f}x",
            verdict(f"{target}x", theirs / ours >= target),
            duration(bare),
            f"{our_peak:,.0f} / {their_peak:,.0f}",
        ]


def duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(TARGETS), help=", ".join(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3, help="runs of each, taken in turn")
    options = parser.parse_args()
    if "FEDCORE_ISOLATED" not in os.environ:
        install_flower()
        isolate()
    markdown(rows(options.workloads, options.repeats))


if __name__ == "__main__":
    main()
