"""Every pair of pieces must train, or be refused with a reason. It prints those that do neither.

.venv/bin/python benchmarks/pairs.py
"""

import itertools
import logging
import multiprocessing
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

import fedcore
from fedcore.aggregation import AGGREGATORS, FRONTS, MODULATIONS, SERVER_STEPS, STALENESS
from fedcore.compression import CODECS, SPLITS
from fedcore.errors import Refused
from fedcore.privacy import PROMISES
from fedcore.selection import SELECTORS
from fedcore.training import LOCAL_RULES

SLOTS = {
    **{slot.option: list(slot.pieces) for slot in (SELECTORS, LOCAL_RULES, SERVER_STEPS, STALENESS)},
    **{slot.option: list(slot.pieces) for slot in (MODULATIONS, CODECS, SPLITS)},
    "aggregator": [*AGGREGATORS.pieces, *(f"{front}+fedavg" for front in FRONTS.pieces)],
    "dp": [f"{name}:epsilon=8" for name in PROMISES.pieces],
    "mode": ["semi-async", "async"],
    "optimizer": ["adam"],
    **{switch: [True] for switch in ("secure_aggregation", "ledger", "keep_updates", "baseline")},
}
PAIRS = [
    {one: first, other: second}
    for one, other in itertools.combinations(SLOTS, 2)
    for first, second in itertools.product(SLOTS[one], SLOTS[other])
]
SMALL = {
    "clients": 8,
    "rounds": 3,
    "epochs": 1,
    "batch_size": 256,
    "lr": 0.05,
    "volunteers": 0.3,
    "baseline": False,
}


def outcome(pair):
    """`trains`, `refused`, or what went wrong."""
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        options = SMALL | {"model": f"mlp:hidden=8,norm={pair.get('local') == 'fedbn'}"} | pair
        if {"fedmd", "feddf", "clusterfl"} & set(pair.values()):
            rows, header = (
                np.random.default_rng(0).integers(17, size=(40, 64)),
                ",".join(f"p{n}" for n in range(64)),
            )
            options["public"] = Path(scratch, "public.csv")
            np.savetxt(options["public"], rows, "%d", ",", header=header, comments="")
        try:
            summary = fedcore.simulate(out=Path(scratch, "run"), report=False, workers=1, **options).summary
        except Refused as error:
            return "refused" if " raised " not in str(error) else str(error)
        except Exception as error:
            return repr(error)
        finally:
            logging.disable(logging.NOTSET)
    if summary["stopped"] or summary["rejected"] or summary["updates"] == 0 or summary["accuracy"] is None:
        return f"{summary['updates']} updates, {summary['rejected']} rejected. {summary['stopped'] or ''}"
    return "trains"


if __name__ == "__main__":
    counts = Counter()
    with multiprocessing.get_context("spawn").Pool() as pool:
        for pair, found in zip(PAIRS, pool.imap(outcome, PAIRS, chunksize=10), strict=True):
            counts[found if found in ("trains", "refused") else "neither"] += 1
            if found not in ("trains", "refused"):
                print(pair, found, flush=True)
    print(f"| Pairs | Train | Refused | Neither |\n|---|---|---|---|\n| {len(PAIRS):,} |", end="")
    print(*(f" {counts[key]:,} |" for key in ("trains", "refused", "neither")), sep="")
    sys.exit(bool(counts["neither"]))
