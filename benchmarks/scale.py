"""The server's memory with 5,000 connected sites, and with a 2 GB model.

.venv/bin/python benchmarks/scale.py [crowd] [huge]

Each is run at a tenth of its size too, to show how time and memory grow. `huge` needs 20 GiB.
"""

import math
import sys
import time

from rounds import run_fedcore
from workloads import WORKLOADS

PAIRS = {"crowd": ("crowd-500", "crowd-5000"), "huge": ("model-200mb", "model-2gb")}


def main():
    print("workload      sites  model MiB  s/round  server MiB  whole run s")
    for pair in sys.argv[1:] or PAIRS:
        for name in PAIRS[pair]:
            workload, began = WORKLOADS[name], time.monotonic()
            seconds, peak = run_fedcore(name)
            model = 4 * sum(map(math.prod, workload.shapes)) / 2**20
            whole = time.monotonic() - began
            print(
                f"{name:12} {workload.clients:6} {model:10.2f} {seconds:8.2f} {peak:11.0f} {whole:12.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
