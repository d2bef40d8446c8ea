"""Vertical learning among three parties: scores, a slow party, and compression.

.venv/bin/python benchmarks/vertical.py DATA_FOLDER [TABLE ...] [--seeds 3]
"""

import itertools
import json
import subprocess
import sys

import numpy as np
from harness import print_tables, simulated, spread, staged

SETS = {
    "Digits": {"data": "digits"},
    "Loans": {
        "data": "{}/tabular/loans_full_schema.csv.gz",
        "target": "interest_rate",
        "drop": ["grade", "sub_grade"],
    },
    "Heart": {"data": "heart:{}/heart_disease"},
}
GOALS = {"Digits": 0.95, "Loans": 0.9}


def settings(name, folder):
    return SETS[name] | {"data": SETS[name]["data"].format(folder), "parties": 3}


def runs(name, folder, seeds, **options):
    found = simulated(seeds=seeds, baseline=False, **settings(name, folder), **options).runs
    return found.assign(final=found[found.score[0]], traffic=found.bytes_up + found.bytes_down)


def over_tls(name, folder, seeds, method):
    flags = [f"--{k}={v}" for k, own in settings(name, folder).items() for v in np.atleast_1d(own)]
    command = [sys.executable, "-m", "fedcore", "bench", f"--method={method}", f"--seeds={seeds}", *flags]
    with staged() as stage:
        lines = subprocess.check_output(
            [*command, "--json", "--no-report", "--no-baseline"], cwd=stage.folder, stderr=subprocess.DEVNULL
        )
    return np.mean([summary[summary["score"]] for summary in map(json.loads, lines.splitlines())])


def scores(folder, seeds):
    yield ["Method", *SETS]
    for method in ("pooled", "local"):
        yield [
            f"`{method}`",
            *(f"{runs(name, folder, seeds, method=method).final.mean():.3f}" for name in SETS),
        ]
    for method in ("split", "vafl", "cascade", "vfb2", "afsgd-vp"):
        yield [f"`{method}`", *(f"{over_tls(name, folder, seeds, method):.3f}" for name in SETS)]


def slow_party(folder, seeds):
    yield ["Set, goal, slow party", "`split`, s", "`vafl`, s", "Sooner", "Final: `split`", "`vafl`"]
    for name, slow in itertools.product(GOALS, (2, 3)):
        with staged() as stage:
            seconds = ("0.001" if party == slow else "0.0001" for party in (1, 2, 3))
            (trace := stage.folder / "trace.csv").write_text("\n".join(["seconds_per_row", *seconds]))
            both = [
                runs(name, folder, seeds, method=m, goal=GOALS[name], trace=trace) for m in ("split", "vafl")
            ]
        times = [own.time_to_goal.astype(float) for own in both]
        sooner, finals = times[0].mean() / times[1].mean(), [f"{own.final.mean():.3f}" for own in both]
        yield [
            f"{name}, {GOALS[name]}, {slow}",
            *(spread(t, "{:.1f}") for t in times),
            f"{sooner:.1f}x",
            *finals,
        ]


def compression(folder, seeds):
    yield ["Method, codec", *(f"{name}: {what}" for name in GOALS for what in ("saved", "points"))]
    for method in ("split", "vafl"):
        plain = {name: runs(name, folder, seeds, method=method) for name in GOALS}
        for codec in ("int8", "top-k"):
            row = [f"`{method}`, `{codec}`"]
            for name, exact in plain.items():
                own = runs(name, folder, seeds, method=method, codec=codec)
                saved, points = 1 - own.traffic.sum() / exact.traffic.sum(), (own.final - exact.final).mean()
                row += [f"{saved:.1%}", f"{100 * points:+.1f}"]
            yield row


if __name__ == "__main__":
    print_tables(__doc__, [scores, slow_party, compression], seeds=3)
