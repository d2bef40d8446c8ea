"""Robust rules and the steps in front of them against literal versions of their definitions; and auto."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import torch
from federation import Vector, adding
from hospitals import patients
from test_aggregation import SCALARS, combined, random_rows, update

from fedcore.aggregation import AGGREGATORS, FRONTS, build_aggregator, bulyan, geometric_median, krum
from fedcore.aggregation.fronts import truncated
from fedcore.errors import Refused


def updates_of(rows, **fields):
    return [update(number, row.clone(), **fields) for number, row in enumerate(rows)]


def passed_on(spec, rows):
    return torch.stack([own.delta for own in FRONTS.build(spec).apply(updates_of(rows))])


@pytest.mark.parametrize(("count", "f", "size"), [(3, 0, 4), (7, 1, 5), (11, 2, 300), (16, 3, 30_000)])
def test_bulyan_matches_brute_force(count, f, size):
    rows = random_rows(count, size, seed=count)
    pool, chosen = list(rows.double().numpy()), []
    while len(chosen) < count - 2 * f:
        nearest = max(1, len(pool) - f - 2)
        scores = [sum(sorted(((a - b) ** 2).sum() for b in pool)[1 : nearest + 1]) for a in pool]
        chosen.append(pool.pop(int(np.argmin(scores))))
    closest = np.argsort(np.abs(chosen - np.median(chosen, axis=0)), axis=0)[: count - 4 * f]
    assert np.allclose(
        bulyan(rows, f), np.take_along_axis(np.array(chosen), closest, 0).mean(axis=0), atol=1e-6
    )


def test_the_geometric_median_minimises_the_weighted_distances():
    rows, weights = random_rows(9, 4).double(), torch.arange(1.0, 10)
    best = scipy.optimize.minimize(
        lambda z: float(weights.double() @ (rows - torch.tensor(z)).norm(dim=1)), np.zeros(4)
    )
    assert np.allclose(geometric_median(rows, weights, steps=300), best.x, atol=1e-3)
    sized = [update(n, row, examples=n + 1) for n, row in enumerate(rows)]
    assert np.allclose(combined("geometric-median:steps=300,by_size=true", sized).delta, best.x, atol=1e-3)


def test_centered_clipping_follows_its_recurrence_from_the_last_result():
    rule, centre = build_aggregator("centered-clipping:radius=1.5,steps=2"), np.zeros(6)
    for seed in range(3):
        rows = random_rows(5, 6, seed) + 3
        for own in updates_of(rows):
            rule.add(own)
        for _ in range(2):
            centre += np.mean(
                [(x - centre) * min(1, 1.5 / np.linalg.norm(x - centre)) for x in rows.numpy()], axis=0
            )
        assert np.allclose(rule.result().delta, centre, atol=1e-5)
        rule.reset()


def test_the_steps_give_the_worked_values():
    assert passed_on("nnm:f=2", SCALARS)[:, 0].tolist() == pytest.approx([3] * 5 + [24.8] * 2)
    assert passed_on("clip:f=2", SCALARS)[:, 0].tolist() == [0, 1, 2.5, 4.5, 7, 7, 7]
    assert passed_on("clip:norm=2", SCALARS)[:, 0].tolist() == [0, 1, 2, 2, 2, 2, 2]
    assert combined("clip:f=2+nnm:f=2+trimmed-mean:f=2", updates_of(SCALARS)).delta.item() == pytest.approx(
        (3 + 2 * 5.6) / 3
    )


def test_buckets_are_a_fresh_partition_each_time():
    front, seen = FRONTS.build("bucket:size=3"), set()
    for _ in range(5):
        means = torch.stack([own.delta for own in front.apply(updates_of(torch.eye(7)))])
        assert (means > 0).sum(dim=0).tolist() == [1] * 7
        assert means.sum(dim=1).tolist() == pytest.approx([1] * 3)
        seen.add(str(means))
    assert len(seen) == 5


def test_momentum_is_kept_for_each_site_and_checkpointed():
    first, second = (build_aggregator("momentum:beta=0.5+fedavg") for _ in range(2))
    first.add(update("a", [8.0]))
    assert first.result().delta.item() == 4
    for name, part in first.parts.items():
        second.parts[name].state.update(part.state)
    second.add(update("a", [0.0]))
    second.add(update("b", [12.0]))
    assert second.result().delta.item() == (2 + 6) / 2


@pytest.mark.parametrize("seed", range(5))
def test_truncation_finds_the_largest_cap(seed):
    sizes = np.random.default_rng(seed).integers(1, 30, 12) ** 2
    sizes[0] = 5000
    caps = [
        cap
        for cap in range(1, 5001)
        if 2 * np.sort(sizes.clip(max=cap))[-4:].sum() <= sizes.clip(max=cap).sum()
    ]
    assert truncated(sizes, 0.3).tolist() == sizes.clip(max=max(caps)).tolist()
    assert truncated(np.array([5, 900, 7]), 0.4).tolist() == [1, 1, 1]


ROBUST = [
    "bulyan:f=2",
    "geometric-median",
    "centered-clipping",
    "auto",
    "nnm:f=2+median",
    "clip:f=2+fedavg",
    "bucket+median",
]


@pytest.mark.parametrize("spec", ROBUST)
@pytest.mark.parametrize("huge", [1e20, 3e38])
def test_huge_finite_values_break_nothing(spec, huge):
    rows = 1 + random_rows(11, 3000) / 100
    rows[0], rows[5] = huge, -huge
    assert (combined(spec, updates_of(rows)).delta - 1).abs().max() < 0.45


def test_krum_tells_close_updates_apart():
    rows = 1000 + random_rows(9, 5000) * torch.arange(9, 0, -1)[:, None] / 100
    assert torch.equal(krum(rows, 2), krum(rows.double() - 1000, 2).float() + 1000)


@pytest.mark.parametrize(
    ("front", "rule"), list(itertools.product(FRONTS.pieces, sorted(AGGREGATORS.pieces.keys() - {"dvw"})))
)
def test_every_step_goes_in_front_of_every_rule_with_as_few_updates_as_it_says(front, rule):
    if front == "bucket" and rule in ("fair", "temporal", "ca2fl"):
        with pytest.raises(Refused, match="a bucket is no site"):
            build_aggregator(f"{front}+{rule}")
        return
    if build_aggregator(rule).tailors:
        with pytest.raises(Refused, match="models of their own"):
            build_aggregator(f"{front}+{rule}")
        return
    count = build_aggregator(f"{front}+{rule}").minimum
    delta = combined(f"{front}+{rule}", updates_of(1 + random_rows(count, 20) / 100)).delta
    assert (delta / (0.1 if front == "momentum" else 1) - 1).abs().max() < 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aggregator": "bulyan:f=2"}, "needs 11 updates"),
        ({"aggregator": "bucket+krum:f=2"}, "needs 13 updates"),
        ({"aggregator": "nnm"}, "goes in front of a rule"),
        ({"aggregator": "nmn+median"}, "Did you mean 'nnm'"),
        ({"aggregator": "clip:norm=1e+3+fedavg", "mode": "async"}, "compares updates"),
    ],
)
def test_what_cannot_work_is_refused(simulate, options, message):
    with pytest.raises(Refused, match=message):
        simulate(**options)


def test_one_fast_attacker_cannot_fill_a_buffer(fed):
    fed.serve_external(7, 2, "--mode=semi-async", "--aggregator=bulyan")
    fed.sites([adding(-100), *[adding(1, seconds=0.2)] * 6])
    assert fed.model["w"].tolist() == [2, 2, 2]


@pytest.mark.parametrize("mode", ["sync", "semi-async"])
def test_auto_quarantines_the_attackers_and_nobody_else(simulate, mode):
    attacks = [None, "sign-flip:scale=3", "gaussian", "ipm:epsilon=5"]
    result = simulate(
        aggregator="auto", attack=attacks, mode=mode, rounds=30, speeds="lognormal:sigma=0.5", workers=1
    )
    for run in result.summaries:
        assert sorted(run["quarantined"]) == sorted(run.get("attackers", []))
        assert run["accuracy"] > 0.93
    updates = result.events("update")
    for event in result.events("quarantined").itertuples():
        released = (
            result.events("released")
            .query("attack == @event.attack and site == @event.site and time > @event.time")
            .time.min()
        )
        own = updates[(updates.attack == event.attack) & (updates.site == event.site)]
        assert not own.began.between(
            event.time + 1e-6, math.inf if pd.isna(released) else released - 1e-6
        ).any()


def test_auto_keeps_an_honest_site_that_alone_has_a_class(simulate):
    frame = patients(1200).assign(site=np.arange(1200) % 8)
    frame.loc[frame.site == 0, ["diagnosis", "age"]] = "Newborn", 0
    frame.to_csv("f.csv", index=False)
    summary = simulate(data="f.csv", target="diagnosis", site_column="site", aggregator="auto").summary
    assert summary["quarantined"] == {}
    assert summary["per_client"]["0"]["accuracy"] > 0.9


def test_a_mended_site_recovers_and_the_report_has_the_evidence_through_a_restart(fed):
    def descending(number):
        def body(model, task):
            noise = torch.randn(50, generator=torch.Generator().manual_seed(100 * number + task.round))
            model.w.data += (
                1000 * noise if number == 1 and task.round < 6 else (noise / 10 + 1 - model.w.data) / 10
            )
            if task.round == 8 and number == 2 and not restarted:
                restarted.append(fed.server.kill())
                fed.serve_external(5, 24, "--aggregator=auto", "--report")

        return body

    restarted = []
    fed.serve_external(5, 24, "--aggregator=auto", "--report")
    fed.sites([descending(number) for number in range(1, 6)], [Vector(50) for _ in range(5)])
    (quarantine,), (release,) = fed.events("quarantined"), fed.events("released")
    assert quarantine["site"] == release["site"] == "1"
    assert fed.summary["per_client"]["1"]["updates"] == 24 - 8
    assert fed.summary["per_client"]["1"]["trust"] == 1
    assert (fed.model["w"] - 1).abs().max() < 0.3
    assert "4 were over 30 times the usual length" in (fed.run / "report.html").read_text()


def test_colluders_count_for_little_even_in_different_buffers():
    rule, forged = build_aggregator("auto"), random_rows(1, 5000, seed=99)[0]
    for step, expected in enumerate([1 / 5, 1 / 17, 1 / 37]):
        rows = random_rows(5, 5000, step)
        rows[0] = forged + rows[0] / 10
        for number, row in enumerate(rows + 0.4):
            rule.add(update(5 * step + number, row))
        assert rule.result().shares[str(5 * step)] == pytest.approx(expected)
        rule.reset()


def test_a_selector_that_heeds_trust_still_lets_attackers_be_named(simulate):
    options = {"clients": 20, "per_round": 10, "mode": "semi-async", "attack": "sign-flip:scale=3"}
    result = simulate(aggregator="auto", selector="balanced", **options)
    assert list(result.summary["quarantined"]) == result.summary["attackers"]
    assert result.rounds.accuracy.iloc[-1] > 0.95
