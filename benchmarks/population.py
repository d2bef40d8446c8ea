"""How a simulated round and its memory grow with the population, with 1,000 clients in flight.

.venv/bin/python benchmarks/population.py [--clients 10000 100000] [--mode sync]
"""

import argparse
import time

from harness import FEDCORE, markdown, staged


def rows(populations, mode):
    yield ["Clients", "Round", "Whole command, 5 rounds", "Peak of the main process"]
    for clients in populations:
        with staged() as stage:
            settings = [f"--clients={clients}", "--per-round=1000", f"--mode={mode}", "--rounds=5"]
            began = time.monotonic()
            peak = stage.finish(stage.start(*FEDCORE, "simulate", "--data=synthetic", "--out=run", *settings))
            whole, seconds = time.monotonic() - began, stage.summary()["round_seconds"]
        yield [f"{clients:,}", f"{seconds:.2f} s", f"{whole:.0f} s", f"{peak:,.0f} MiB"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--clients", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--mode", default="sync")
    options = parser.parse_args()
    markdown(rows(options.clients, options.mode))
