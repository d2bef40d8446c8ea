"""The server's memory with 5,000 connected sites, and with a 2 GB model.

.venv/bin/python benchmarks/scale.py [crowd] [huge]

Each is run at a tenth of its size too, to show how time and memory grow. `huge` needs 20 GiB.
"""

import math
import sys

from harness import markdown
from rounds import duration, run_fedcore
from workloads import WORKLOADS

PAIRS = {"crowd": ("crowd-500", "crowd-5000"), "huge": ("model-200mb", "model-2gb")}


def rows(pairs):
    yield ["Sites", "Model, MB", "Round", "Server peak, MiB"]
    for name in (name for pair in pairs for name in PAIRS[pair]):
        workload, (seconds, peak) = WORKLOADS[name], run_fedcore(name)
        megabytes = 4e-6 * sum(map(math.prod, workload.shapes))
        yield [f"{workload.clients:,}", f"{megabytes:,g}", duration(seconds), f"{peak:,.0f}"]


if __name__ == "__main__":
    markdown(rows(sys.argv[1:] or PAIRS))
