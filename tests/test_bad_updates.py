"""One bad update is rejected alone, its sender is named, and the run goes on."""

import numpy as np
import pytest
import torch
from federation import WAIT, Vector, adding
from raw import vector

import fedcore

GOOD = vector([5, 5, 5])


@pytest.mark.parametrize(
    ("tensors", "fields", "reason"),
    [
        (vector([5, np.nan, 5]), {}, "NaN"),
        (vector([5, np.inf, 5]), {}, "infinity"),
        (vector([5]), {}, r"float32 \[1\] where"),
        (GOOD | {"extra": np.ones(2)}, {}, "'extra' is not part"),
        ({}, {}, "is missing"),
        ({"trainable.float32": np.ones(3)}, {}, "is float64"),
        (GOOD, {"examples": -9}, "-9 rows"),
        (GOOD, {"examples": 0}, "0 rows"),
        (GOOD, {"examples": 10**12}, "1,000,000,000,000 rows"),
        (GOOD, {"examples": 10**8}, "--max-examples"),
        (GOOD, {"validation": [2, 3]}, "impossible"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_update_alone_is_rejected(fed, tensors, fields, reason):
    server = fed.serve_external(3, 2)
    honest = [fed.site(1, adding(1)), fed.site(2, adding(3))]
    bad = fed.raw("west")
    bad.send("reply", tensors, **{"task": bad.task()["id"], "examples": 10} | fields)
    bad.receive("rejection")
    bad.reply(bad.task(), step=5)  # it is not shut out
    assert bad.finish().tolist() == [5, 5, 5]
    server.ends().says(f"Rejected the update of site west: .*{reason}")
    assert all(site.result(WAIT).w.tolist() == [5, 5, 5] for site in honest)
    assert (fed.summary["updates"], fed.summary["rejected"]) == (5, 1)


def test_duplicates_and_unknown_tasks_do_not_count(fed):
    server = fed.serve_external(2, 1)
    first, second = fed.raw(1), fed.raw(2)
    mine, theirs = first.task(), second.task()
    first.reply(theirs, step=100)
    assert "unknown task" in first.receive("rejection")["reason"]
    first.reply(mine, step=2)
    first.reply(mine, step=100)
    assert "duplicate" in first.receive("rejection")["reason"]
    second.reply(theirs, step=4)
    assert first.finish().tolist() == second.finish().tolist() == [3, 3, 3]
    server.ends()
    assert fed.summary["per_client"]["1"]["rejected"] == 2


def test_a_large_true_count_is_believed_when_the_operator_says_so(fed):
    fed.serve_external(2, 1, "--max-examples", 10**8)
    fed.sites([adding(1), adding(0)], examples=[10**8, 100])
    assert fed.model["w"][0] == pytest.approx(1 - 1e-6)


@pytest.mark.parametrize(("mode", "rounds"), [("sync", 2), ("sync", 1000), ("async", 2), ("semi-async", 2)])
def test_when_every_site_has_no_rows_the_model_is_unchanged_and_the_run_fails(fed, mode, rounds):
    server = fed.serve_external(2, rounds, "--mode", mode)
    for site in (1, 2):
        fed.site(site, adding(1), examples=0)
    assert "0 rows" in server.ends(1).log
    assert fed.model["w"].tolist() == [0, 0, 0]


def test_a_site_that_keeps_failing_does_not_hold_up_async(fed):
    fed.serve_external(2, 20, "--mode=async")
    fed.sites([adding(1, seconds=0.01), adding(torch.nan)])
    assert fed.model["w"].isfinite().all()
    assert fed.summary["per_client"]["1"]["updates"] == 40
    assert 1 <= fed.summary["rejected"] <= 12  # it is rested for longer each time


def test_a_robust_rule_goes_on_past_a_bad_update_only_if_enough_remain(fed):
    server = fed.serve_external(6, 100, "--aggregator=krum:f=1")
    for site in range(1, 5):
        fed.site(site, adding(1))
    fed.site(5, lambda model, task: adding(1 if task.round <= 2 else torch.nan)(model, task))
    fed.site(6, adding(torch.nan))
    assert "4 usable updates, and needs 5. Mend the updates of site 5, 6" in server.ends(1).log
    assert fed.model["w"].tolist() == [2, 2, 2]


def test_an_aggregate_that_overflows_is_not_applied(fed):
    server = fed.serve_external(1, 2, "--server-step=sgd:lr=10,momentum=0.9")
    fed.sites([lambda model, task: adding(1e38 if task.round == 1 else 1)(model, task)])
    server.says("unchanged: .*overflow")
    assert fed.model["w"].tolist() == [10, 10, 10]


def test_a_negative_variance_is_rejected(fed):
    fed.serve_external(2, 1)
    models = [torch.nn.BatchNorm1d(1), torch.nn.BatchNorm1d(1)]
    fed.sites([adding(1), lambda model, _: model.running_var.fill_(-5) is None], models)
    assert (fed.model["running_var"].item(), fed.summary["rejected"]) == (1, 1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model: setattr(model.w, "data", torch.ones(1)), r"float32 \[1\] where"),
        (lambda model: model.register_buffer("extra", torch.ones(1)), "'extra' is not part"),
        (lambda model: model.requires_grad_(False), "'w' is frozen"),
    ],
    ids=["shape", "key", "frozen"],
)
def test_a_model_that_changes_in_the_loop_is_caught_at_both_ends(fed, change, cause):
    server = fed.serve_external(2, 2)
    honest, changed = fed.site(1, adding(1)), fed.site(2, lambda model, _: change(model))
    with pytest.raises(fedcore.FedcoreError, match=cause):
        changed.result(WAIT)
    assert honest.result(WAIT).w.tolist() == [2, 2, 2]
    server.ends().says(f"Rejected the update of site 2: .*{cause}")


def test_a_different_model_is_refused_at_the_door_and_may_come_back_mended(fed):
    server = fed.serve_external(2, 1)
    honest = fed.site(1, adding(1))
    server.says("Site 1 joined")
    with pytest.raises(
        fedcore.FedcoreError, match=r"'w' is float32 \[4\] where the federation's is float32 \[3\]"
    ):
        fed.site(2, adding(1), Vector(4)).result(WAIT)
    server.says("Refused site 2")
    assert fed.site(2, adding(3)).result(WAIT).w.tolist() == honest.result(WAIT).w.tolist() == [2, 2, 2]


def test_a_mistaken_first_site_does_not_fix_the_model_for_good(fed):
    server = fed.serve_external(2, 1)
    mistaken = fed.raw(1, size=9)
    server.says("Site 1 joined")
    mistaken.close()
    server.says("Lost site 1")
    assert fed.sites([adding(1)] * 2)[0].w.tolist() == [1, 1, 1]


def test_a_sites_words_cannot_steer_the_operators_terminal(fed):
    server = fed.serve_external(1, 2)
    site = fed.raw(1)
    site.send("failure", task=site.task()["id"], reason="\x1b[2J\nround 9/9 [bold]")
    site.finish()
    assert r"\x1b[2J\nround 9/9 [bold]" in server.ends().log
    assert "\x1b" not in server.log


def test_a_site_cannot_decide_the_live_score_with_impossible_counts(fed):
    fed.serve_external(2, 1)
    honest, liar = fed.raw(1), fed.raw(2)
    honest.reply(honest.task(), validation=[1000, 0])
    liar.reply(liar.task(), validation=[1001, 1001])
    fed.server.says("site 2: its validation counts are impossible")
    fed.reaches_round(1)
    assert fed.events("round")[0]["accuracy"] == 0
