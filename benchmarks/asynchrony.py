"""Virtual time to 0.80 on FEMNIST's writers, with log-normal speeds: semi-async beside sync.

    .venv/bin/python benchmarks/asynchrony.py FEMNIST_FOLDER [--seeds 2]

Sync has the rate and momentum that were fastest on seed 0, of 0.05, 0.15 and 0.25 with 0.8 and 0.9.
"""

import argparse
import statistics

from harness import simulated

TUNED = {"lr": 0.25, "server_step": "sgd:momentum=0.8", "per_round": 20, "rounds": 100}
SETTINGS = {
    "semi-async, defaults (40 at once)": {"mode": "semi-async"},
    "semi-async, 20 at once": {"mode": "semi-async", "per_round": 20, "lr": 0.2},
    "sync, cohort 10": TUNED | {"per_round": 10, "rounds": 150},
    "sync, cohort 20": TUNED,
    "sync, cohort 50": TUNED | {"per_round": 50, "rounds": 50},
    "sync, first 20 of 26": TUNED | {"per_round": 26, "buffer": 20},
    "sync, first 20 of 50": TUNED | {"per_round": 50, "buffer": 20},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--seeds", type=int, default=2)
    options, first = parser.parse_args(), None
    print(f"{'':34} accuracy  seconds to goal, by seed   over the first row (target: 5x for plain sync)")
    for name, settings in SETTINGS.items():
        runs = simulated(data=f"femnist:{options.folder}", goal=0.8, seeds=options.seeds, **settings).runs
        seconds = runs.time_to_goal.astype(float).fillna(float("inf")).tolist()
        first = first or statistics.fmean(seconds)
        by_seed = " ".join(f"{value:6.2f}" for value in seconds)
        print(
            f"{name:34} {runs.accuracy.mean():8.3f}  {by_seed:26} {statistics.fmean(seconds) / first:.1f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
