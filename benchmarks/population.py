"""How a simulated round and its memory grow with the population, with 1,000 clients in flight.

.venv/bin/python benchmarks/population.py [--clients 10000 100000] [--mode sync]
"""

import argparse
import time

from harness import FEDCORE, staged


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--clients", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--mode", default="sync")
    options, first = parser.parse_args(), None
    print("clients  s/round  ratio  whole command s  peak MiB  (target: under 4,096 MiB, and far under 10x)")
    for clients in options.clients:
        with staged() as stage:
            settings = [f"--clients={clients}", "--per-round=1000", f"--mode={options.mode}", "--rounds=5"]
            began = time.monotonic()
            peak = stage.finish(stage.start(*FEDCORE, "simulate", "--data=synthetic", "--out=run", *settings))
            seconds = stage.summary()["round_seconds"]
            first = first or seconds
            whole = time.monotonic() - began
            print(
                f"{clients:7,} {seconds:8.2f} {seconds / first:6.1f} {whole:16.0f} {peak:9,.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
