"""Pieces together. benchmarks/pairs.py tries every pair; this tries a seeded sample."""

import random

import pairs


def test_a_pair_of_pieces_trains_or_is_refused():
    found = {str(pair): pairs.outcome(pair) for pair in random.Random(0).sample(pairs.PAIRS, 80)}
    assert {pair: outcome for pair, outcome in found.items() if outcome not in ("trains", "refused")} == {}
    assert list(found.values()).count("trains") > 55


def test_five_pieces_without_a_barrier_through_a_kill(fed):
    pieces = {"selector": "oort", "aggregator": "trimmed-mean:f=1", "codec": "int8", "server_step": "adam"}
    sizes = {"clients": 6, "per_round": 5, "buffer": 3, "rounds": 15, "partition": "iid"}
    fed.run_through_a_kill({"mode": "semi-async", "explain": True, **pieces, **sizes})
    summary = fed.summary
    assert (summary["rounds"], summary["rejected"], summary["accuracy"] > 0.85) == (15, 0, True)
    assert summary["updates"] == sum(site["updates"] for site in summary["per_client"].values())
    assert summary["importance"]["feature 1"] == 0 < summary["importance"]["feature 36"]  # a blank corner
