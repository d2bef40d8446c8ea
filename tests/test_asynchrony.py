"""Weighting and pacing against literal versions of their definitions, and the defaults against sync."""

import math
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from federation import until
from safetensors.torch import load_file, save_file
from test_aggregation import attached, update
from test_modes import seated, start_of

from fedcore.aggregation import build_aggregator
from fedcore.completion import make_job
from fedcore.data.partitions import PARTITIONS
from fedcore.errors import Refused
from fedcore.messages import Validation
from fedcore.models import Binding
from fedcore.programs.plan import make_plan
from fedcore.training import LOCAL_RULES

ROWS = {"0": 10, "1": 20, "2": 30, "3": 40}
SIZE = 5
# Sites of equal size, whose tasks take 1, 2, ... times as long.
LADDER = {"data": "digits", "partition": "iid", "epochs": 1, "model": "linear", "trace": "ladder.csv"}


def ladder(*times):
    Path("ladder.csv").write_text("\n".join(["seconds_per_row", *(str(each / 1000) for each in times)]))
    return LADDER | {"clients": len(times)}


def drive(rule, together=2, steps=12, **fields):
    """Feeds it updates of mixed staleness. Yields the weights, those updates, and its step."""
    random, view = np.random.default_rng(0), rule.overview
    history = [view.weights]
    for _ in range(steps):
        updates = []
        for site in random.choice(list(ROWS), together, replace=False):
            staleness = int(random.integers(min(4, len(history))))
            own = {"staleness": staleness, "start": history[-1 - staleness], "discount": 1 / (1 + staleness)}
            updates.append((site, random.normal(size=SIZE), own | {"examples": ROWS[site]} | fields))
            rule.add(update(*updates[-1][:2], **updates[-1][2]))
        delta = rule.result().delta
        rule.reset()
        yield view.weights, [update(site, sent, **own) for site, sent, own in updates], delta
        history.append(view.weights + delta)
        view.weights, view.version, view.updates = history[-1], view.version + 1, view.updates + together


def built(spec, **options):
    return attached(build_aggregator(spec), SIZE, ROWS, **options)


def mean(vectors, weights):
    return sum(weight * vector for vector, weight in zip(vectors, weights, strict=True)) / sum(weights)


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)


def test_age_aware_averages_models_by_rows_and_age():
    for weights, updates, delta in drive(built("age:gamma=0.5")):
        close(
            weights + delta,
            mean([u.model for u in updates], [u.examples * 0.5**u.staleness for u in updates]),
        )


def test_temporal_weights_cover_every_site_and_are_normalised():
    latest = dict.fromkeys(ROWS, (torch.zeros(SIZE), 0))
    for now, (weights, updates, delta) in enumerate(drive(built("temporal:base=1.5"), together=1), 1):
        latest |= {u.site: (u.model, now) for u in updates}
        models, times = zip(*latest.values(), strict=True)
        close(
            weights + delta,
            mean(models, [n * 1.5 ** (t - now) for n, t in zip(ROWS.values(), times, strict=True)]),
        )


def test_temporal_keeps_a_time_for_each_group_of_layers():
    rule, shallow = attached(build_aggregator("temporal:base=2"), 2), torch.tensor([True, False])
    for site, value, entries in [(0, 8, None), (1, 4, None), (0, 2, shallow), (1, 1, None)]:
        before = rule.overview.weights
        rule.add(update(site, value - before, start=before, entries=entries))
        rule.overview.weights, rule.overview.version = before + rule.result().delta, rule.overview.version + 1
        rule.reset()
        assert entries is None or rule.overview.weights[1] == before[1]
    assert rule.overview.weights.tolist() == pytest.approx([(1 + 2 / 2) / 1.5, (1 + 8 / 8) / 1.125])


def test_ca2fl_corrects_the_mean_of_all_last_updates():
    last = dict.fromkeys(ROWS, torch.zeros(SIZE))
    for _, updates, delta in drive(built("ca2fl")):
        close(delta, sum(last.values()) / 4 + sum(u.delta - last[u.site] for u in updates) / 2)
        last |= {u.site: u.delta for u in updates}


def test_fedstaleweight_gives_the_usually_stale_more():
    seen = {site: [] for site in ROWS}
    for _, updates, delta in drive(built("stale-weight:recent=3")):
        for u in updates:
            seen[u.site].append(u.staleness)
        close(delta, mean([u.delta for u in updates], [2 * np.mean(seen[u.site][-3:]) + 1 for u in updates]))


def test_dual_weighs_by_share_of_all_rows_and_by_agreement():
    trend = torch.zeros(SIZE)
    for _, (u,), delta in drive(built("dual"), together=1):
        agreement = (1 + torch.cosine_similarity(u.delta, trend, dim=0)) / 2 if trend.any() else 1
        close(delta, u.examples / 100 * agreement * u.discount * u.delta)
        trend = 0.9 * trend + 0.1 * delta


@pytest.mark.parametrize("adaptive", [False, True])
def test_taylor_is_dc_asgd(adaptive):
    squares, lr = torch.zeros(SIZE), 0.1
    for weights, (u,), delta in drive(built(f"taylor:adaptive={adaptive}+fedavg"), 1, 5, lr=lr, discount=1):
        gradient = -u.delta / lr
        squares = 0.95 * squares + 0.05 * gradient**2
        strength = 2 / (squares + 1e-7).sqrt() if adaptive else 0.04
        close(delta, -lr * (gradient + strength * gradient * gradient * (weights - u.start)))


def test_the_majority_decides_each_sign_however_large_the_minority():
    rule = attached(build_aggregator("vote:rate=0.01"), 3, lr=0.5)
    for site, delta in enumerate([[1, -1, 2], [2, -3, -1], [-900, 900, -5]]):
        rule.add(update(site, delta, examples=1 + 99 * site, lr=0.25))
    assert rule.result().delta.tolist() == pytest.approx([0.005, -0.005, -0.005])


def test_dvw_weighs_latest_models_by_their_pooled_scores():
    rule = attached(build_aggregator("dvw"))
    rule.add(update(0, [1], start=torch.zeros(1)))
    rule.add(update(1, [5], start=torch.zeros(1)))
    asked = [(site, model.item(), judges) for site, model, judges in rule.unscored({"0"})]
    assert asked == [("0", 1, ["0"]), ("1", 5, ["0"])]
    assert [judges for *_, judges in rule.unscored({"0", "1"})] == [["1"], ["1"]]
    rule.scored("0", {"0": Validation(10, 9), "1": Validation(30, 15)})
    rule.scored("1", {"0": Validation(10, 0)})
    rule.scored("1", {"1": Validation(30, 8)})
    assert rule.result().delta.item() == pytest.approx((0.6 * 1 + 0.2 * 5) / 0.8)


def test_dvw_gives_a_site_with_wrong_labels_almost_no_say(simulate):
    result = simulate(method="dvw", clients=5, partition="iid", attack="label-flip:share=0.2", rounds=2)
    shares = result.events("update").groupby("site").share.max()
    assert shares[result.summary["attackers"]].max() < 0.05 < 0.2 < shares.median()


def test_a_branch_is_the_mean_of_its_holders_latest():
    plan = make_plan(make_job({"split": "branches"}))
    plan.split.prepare(Binding(torch.nn.Linear(1, 3, bias=False)).layout, 3)
    rule = attached(plan.aggregator, 3)
    for site, value, counts, accuracy in [
        (0, 9, [5, 5, 0], 1),
        (1, 4, [0, 30, 0], 0.5),
        (0, 2, [5, 5, 0], 1),
    ]:
        fields = {"start": torch.zeros(3), "counts": torch.tensor(counts), "metrics": {"accuracy": accuracy}}
        rule.add(update(site, [value] * 3, **fields))
        delta = rule.result().delta
        rule.reset()
    assert delta.tolist() == pytest.approx([2, (5 * 2 + 15 * 4) / 20, 0])


def test_aso_fed_corrects_each_gradient_and_remembers_across_tasks():
    rule, last, running, state = LOCAL_RULES.build("aso:beta=0.3"), 0, 0, {}
    for gradient in (1.0, 4.0, -2.0, 3.0):
        rule.state, before, ours = dict(state), repr(state), torch.tensor([gradient])
        rule.start([torch.zeros(1)])
        rule.adjust([torch.zeros(1)], [ours])
        assert ours.item() == pytest.approx(gradient - last + running)
        assert repr(state) == before
        running, last, state = 0.3 * running + 0.7 * last, gradient, rule.state


def test_fair_ends_as_the_mean_of_all_sites_last_updates_less_the_way_since():
    latest = {}
    for weights, updates, delta in drive(built("fair:by=0,pull=0.25", mode="semi-async")):
        latest |= {u.site: u for u in updates}
        pulled = [u.delta - 0.25 * (weights - u.start) for u in latest.values()]
        close(delta, mean(pulled, [u.examples for u in latest.values()]))


def test_fair_begins_as_fedbuff_with_less_weight_on_the_stalest():
    for _, updates, delta in drive(built("fair", mode="semi-async")):
        discounted = [u.discount * min(1, 2 / (u.staleness + 1)) ** 0.5 * u.delta for u in updates]
        close(delta, mean(discounted, [u.examples for u in updates]))


def test_a_site_that_has_stopped_does_not_hold_the_model_back(fed):
    fed.serve_external(2, 30, "--mode=async", "--aggregator=fair:by=0", "--patience=600")
    (going, stopped), tasks = seated(fed, 2)
    stopped.reply(tasks[1], 0)
    stopped.task()
    task, starts = tasks[0], []
    for _ in range(40):
        going.reply(task, 1)
        starts.append(start_of(task := going.task()))
    assert starts[17] - starts[16] < 0.1
    assert starts[-1] - starts[-2] == pytest.approx(0.5)


def slow_score(summary):
    sites = list(summary["per_client"].values())
    return np.mean([site["accuracy"] for site in sites[-len(sites) * 3 // 10 :]])


@pytest.mark.parametrize(
    ("sizes", "rounds"), [({"clients": 10}, 100), ({"clients": 50, "per_round": 10}, 45)]
)
def test_by_default_slow_sites_own_classes_are_learnt_as_well_as_in_sync(simulate, sizes, rounds):
    options = {"partition": "exclusive", "speeds": "stragglers", "model": "linear", "epochs": 1} | sizes
    sync = simulate(rounds=20, **options).summary
    for mode in ("semi-async", "async"):
        default = simulate(mode=mode, rounds=rounds, **options).summary
        assert default["virtual_seconds"] <= sync["virtual_seconds"]
        assert slow_score(default) > slow_score(sync) - 0.02
    biased = simulate(method="fedasync", rounds=rounds, **options).summary
    assert slow_score(biased) < slow_score(sync) - 0.1


def test_the_exclusive_partition_keeps_classes_to_the_last_sites():
    labels = np.repeat(np.arange(10), [200] * 7 + [20] * 3)
    shares = PARTITIONS.build("exclusive")(labels, 10, np.random.default_rng(0))
    assert [labels[rows].max() >= 7 for rows in shares] == [False] * 7 + [True] * 3
    assert list(map(len, shares)) == [146] * 10


def test_semisync_fills_the_slowest_sites_time(simulate):
    updates = simulate(method="semisync", rounds=3, **ladder(1, 2, 8)).events("update")
    assert updates.work[:3].tolist() == [1, 1, 1]
    assert updates[updates.version == 3].sort_values("site").work.tolist() == pytest.approx(
        [16, 8, 2], rel=0.01
    )
    assert updates.staleness.max() == 0


def test_aso_fed_raises_a_slow_sites_rate(fed):
    fed.serve_external(1, 3, "--selector=by-delay:unit=1e-9")
    (site,), (task,) = seated(fed, 1)
    site.reply(task)
    rate = site.task()["rate"]
    assert (task["rate"], rate) == (
        1,
        pytest.approx(math.log(until(lambda: fed.events("update"))[0]["seconds"] * 1e9)),
    )


def test_safa_picks_those_skipped_last_and_counts_the_rest_next_round(fed):
    fed.serve_external(3, 9, "--selector=safa:fraction=0.3", "--max-staleness=2")
    (a, b, c), tasks = seated(fed, 3)
    a.reply(tasks[0], 3)
    task = a.task()
    assert start_of(task) == 1  # the others count with the initial model
    a.reply(task, 8)  # 9, but it was picked last time
    time.sleep(0.3)
    b.reply(tasks[1], 6)
    assert start_of(b.task()) == (3 + 6 + 0) / 3
    a.reply(a.task(), 9)
    assert start_of(a.task()) == (12 + 6 + 0) / 3
    restart = c.task()  # it has fallen too far behind
    assert (start_of(restart), restart["version"]) == (6, 3)


def test_safa_counts_a_bypassed_model_one_round_later():
    plan = make_plan(make_job({"selector": "safa"}))
    rule, steps = attached(plan.aggregator), []
    for picked, sent in [("0", {0: 2, 1: 10}), ("0", {0: 4})]:
        plan.selector.picked = {picked}
        for site, value in sent.items():
            rule.add(update(site, [value], start=torch.zeros(1)))
        steps.append(rule.result().delta.item())
        rule.reset()
    assert steps == [(2 + 0) / 2, (4 + 10) / 2]


def test_fedat_mirrors_the_tiers_counts(fed):
    fed.serve_external(2, 9, "--selector=fedat:tiers=2")
    (fast, slow), tasks = seated(fed, 2)
    fast.reply(tasks[0], 0)
    time.sleep(0.3)
    slow.reply(tasks[1], 2)
    for _ in range(3):  # the fast tier counts by the slow tier's rounds, of which there are none
        task = fast.task()
        assert start_of(task) == 1
        fast.reply(task, 4)
    assert start_of(fast.task()) == 1
    slow.reply(slow.task(), 8)
    assert start_of(slow.task()) == pytest.approx(1 / 4 * 5 + 3 / 4 * 9)


def test_each_of_fedats_tiers_is_synchronous(simulate):
    updates = simulate(selector="fedat:tiers=2", rounds=12, **ladder(9, 1, 8, 2)).events("update")
    first, *groups = updates.groupby("version").site.agg(lambda sites: "".join(sorted(sites)))
    assert first == "1234" and set(groups) == {"13", "24"}
    assert Counter(groups)["24"] >= 4 * Counter(groups)["13"]


def test_fedcompass_brings_sites_of_unequal_speed_in_together(simulate):
    updates = simulate(method="fedcompass", rounds=12, **ladder(1, 2, 4, 40)).events("update")
    assert updates.work.between(0.39, 2.001).all()
    updates["end"] = updates.began + updates.seconds
    groups = [group for _, group in updates.groupby("version")]
    assert all(np.ptp(group.end) < 0.02 for group in groups)
    settled = next(g for g in reversed(groups[:-1]) if len(g) == 3).sort_values("site")
    assert settled.work.tolist() == pytest.approx([2, 1, 0.5], rel=0.02)
    assert len(groups[0]) == 1  # a first update is applied at once


@pytest.mark.parametrize("selector", ["safa", "fedat:tiers=3", "compass"])
def test_a_pacer_copes_with_devices_that_drop_out_go_offline_and_change_speed(simulate, selector):
    options = {"dropout": 0.2, "availability": "exponential:on=0.5,off=0.1", "speed_change": 7}
    summary = simulate(selector=selector, model="linear", rounds=30, **options).summary
    assert summary["accuracy"] > 0.8 and summary["rejected"] == 0


SURVIVORS = [
    {"method": "semisync", "selector": "semisync:epochs=0.5"},
    {"method": "safa"},
    {"method": "fedat", "selector": "fedat:tiers=2"},
    {"method": "fedcompass"},
    {"method": "age-aware", "codec": "fp16"},
    {"method": "layerwise", "split": "layerwise:period=3,deep_rounds=2"},
    {"method": "dual", "codec": "polyline"},
    {"method": "dvw", "mode": "async"},
    {"method": "aso-fed", "codec": "int8"},
    {"method": "dc-asgd", "codec": "bf16"},
    {"method": "ca2fl"},
    {"method": "fedstaleweight"},
    {"method": "branches"},
    {"mode": "semi-async", "codec": "sign"},
    {"mode": "async", "codec": "double-ended"},
]


@pytest.mark.parametrize("options", SURVIVORS, ids=lambda options: " ".join(options.values()))
def test_a_method_learns_over_sockets_through_a_kill(fed, options):
    small = {"clients": 3, "rounds": 12, "epochs": 1, "partition": "iid", "model": "mlp:hidden=32"}
    fed.run_through_a_kill(small | options)
    assert fed.summary["accuracy"] > 0.7 and fed.summary["rejected"] == 0
    tasks = [event["task"] for event in fed.events("update")]
    assert len(set(tasks)) == len(tasks) == fed.summary["updates"]
    assert not fed.events("overdue")


@pytest.mark.parametrize("spec", ["fair", "temporal", "ca2fl", "stale-weight", "dual", "taylor+shares"])
def test_a_rule_goes_on_from_its_saved_state(spec, tmp_path):
    unbroken, broken = (built(spec, mode="semi-async") for _ in range(2))
    unbroken.overview.rounds = broken.overview.rounds = 50
    for number, (one, other) in enumerate(zip(drive(unbroken), drive(broken), strict=True)):
        assert one[2].equal(other[2])
        if number == 5:
            for name, part in broken.parts.items():
                save_file(part.state, tmp_path / name)
                part.state = load_file(tmp_path / name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"selector": "fedat", "mode": "sync"}, "at their own pace"),
        ({"selector": "compass", "buffer": 3}, "decides itself when to aggregate"),
        ({"selector": "compass:least=3"}, "more than most"),
        ({"selector": "safa", "per_round": 3}, "every site train at once"),
        ({"selector": "safa", "aggregator": "median"}, "its own way"),
        ({"aggregator": "clip+dvw"}, "works only alone"),
        ({"method": "ca2fl", "data": "synthetic", "clients": 1000, "model": "mlp:hidden=65536"}, "limit is"),
        ({"partition": "exclusive", "clients": 1}, "no rows"),
    ],
)
def test_what_cannot_work_is_refused(simulate, options, message):
    with pytest.raises(Refused, match=message):
        simulate(**options)


@pytest.mark.parametrize("spec", ["fair:by=0", "temporal", "ca2fl", "dvw"])
def test_a_window_that_is_dropped_leaves_nothing_in_the_cache(spec):
    clean, spoilt = (built(spec, mode="semi-async") for _ in range(2))
    spoilt.add(update("3", [1e6] * SIZE))
    spoilt.reset()
    for one, other in zip(drive(clean, steps=2), drive(spoilt, steps=2), strict=True):
        close(one[2], other[2])
