"""Rules against values worked out by hand, and against slow, literal versions of their definitions."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats
import torch

from fedcore.aggregation import (
    AGGREGATORS,
    SERVER_STEPS,
    STALENESS,
    Update,
    build_aggregator,
    krum,
    median,
    multi_krum,
    trimmed_mean,
)
from fedcore.aggregation.krum import krum_scores
from fedcore.completion import make_job
from fedcore.errors import BadUpdate

SCALARS = torch.tensor([0, 1, 2.5, 4.5, 7, 50, 60])[:, None]


def random_rows(count, size, seed=0):
    return torch.randn(count, size, generator=torch.Generator().manual_seed(seed))


def update(site, delta, **fields):
    defaults = {"statistics": torch.empty(0), "counters": torch.empty(0, dtype=torch.int64), "examples": 1}
    delta = torch.as_tensor(delta, dtype=torch.float32)
    return Update(site=str(site), delta=delta, **defaults | {"start": torch.zeros_like(delta)} | fields)


def attached(aggregator, size=1, rows=None, **options):
    """With a view of a run that the test can change."""
    rows = rows or {"0": 1, "1": 1}
    view = {
        "weights": torch.zeros(size),
        "version": 0,
        "rounds": 0,
        "updates": 0,
        "all_rows": sum(rows.values()),
    }
    aggregator.attach(SimpleNamespace(job=make_job({"clients": len(rows)} | options), rows=rows, **view))
    return aggregator


def fitted(spec, updates):
    return attached(build_aggregator(spec), len(updates[0].delta), {u.site: u.examples for u in updates})


def combined(spec, updates):
    aggregator = fitted(spec, updates)
    for each in updates:
        aggregator.add(each)
    return aggregator.result()


def test_worked_example():
    assert krum_scores(SCALARS, 2).tolist() == [27.5, 15.5, 12.5, 22.5, 62.5, 4019.25, 5989.25]
    assert krum(SCALARS, f=2).item() == 2.5
    assert multi_krum(SCALARS, f=2, m=5).item() == multi_krum(SCALARS, 2).item() == 3
    assert median(SCALARS).item() == 4.5
    assert trimmed_mean(SCALARS, f=2).item() == pytest.approx(14 / 3)


@pytest.mark.parametrize(("count", "f", "size"), [(5, 1, 3), (10, 2, 50), (12, 4, 40_000)])
def test_rules_match_brute_force(count, f, size):
    rows = random_rows(count, size, seed=count)
    plain = rows.double().numpy().copy()
    scores = [sum(sorted(((a - b) ** 2).sum() for b in plain)[1 : count - f - 1]) for a in plain]
    assert np.array_equal(krum(rows, f=f), plain[np.argmin(scores)])
    assert np.allclose(multi_krum(rows, f=f), plain[np.argsort(scores)[: count - f]].mean(axis=0), atol=1e-6)
    assert np.allclose(median(rows), np.median(plain, axis=0), atol=1e-6)
    assert np.allclose(trimmed_mean(rows, f=f), scipy.stats.trim_mean(plain, (f + 0.5) / count), atol=1e-6)
    assert np.array_equal(rows, plain), "the input was changed"


@pytest.mark.parametrize("rule", [krum, multi_krum, trimmed_mean, median])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_one_huge_update_does_not_move_a_robust_rule(rule, dtype):
    rows = (1 + random_rows(7, 100) * 1e-3).to(dtype)
    rows[0] = torch.finfo(dtype).max
    result = rule(rows)
    assert result.dtype == dtype
    assert (result - 1).abs().max() < 0.02


def test_a_rule_refuses_too_few_updates():
    with pytest.raises(ValueError, match="needs 7 updates, not 6"):
        krum(SCALARS[:6], f=2)
    with pytest.raises(ValueError, match="negative"):
        trimmed_mean(SCALARS, f=-1)


@pytest.mark.parametrize("size", [5, 300_000])
def test_fedavg_weighs_by_rows_and_damps_without_renormalising(size):
    rows, counts, discounts = random_rows(3, size), [10, 30, 60], [1, 0.5, 0.25]
    updates = [update(i, rows[i], examples=counts[i], discount=discounts[i]) for i in range(3)]
    expected = (10 * rows[0] + 15 * rows[1] + 15 * rows[2]) / 100
    assert torch.allclose(combined("fedavg", updates).delta, expected, atol=1e-6)
    equal = (rows[0] + rows[1] / 2 + rows[2] / 4) / 3
    assert torch.allclose(combined("fedavg:by_size=false", updates).delta, equal, atol=1e-6)


def test_iflf_matches_its_formula():
    rows, counts, accuracies = random_rows(4, 40_000) + 0.5, [5, 10, 20, 40], [0.9, 0.5, 0.7, None]
    rows[2] *= -1
    cosines = [[float(torch.cosine_similarity(a, b, dim=0)) for b in rows.double()] for a in rows.double()]
    weights = np.array(
        [
            counts[i] * (accuracies[i] or 0.7) * (1 + max(-0.25, (sum(cosines[i]) - 1) / 3)) / 2
            for i in range(4)
        ]
    )
    weights /= weights.sum()
    metrics = [{} if accuracy is None else {"accuracy": accuracy} for accuracy in accuracies]
    result = combined("iflf", [update(i, rows[i], examples=counts[i], metrics=metrics[i]) for i in range(4)])
    assert list(result.shares.values()) == pytest.approx(weights)
    assert np.allclose(result.delta, weights @ rows.numpy(), atol=1e-6)


def test_iflf_edge_cases():
    assert combined("iflf", [update(1, [2.0])]).delta.item() == 2
    assert combined("iflf", [update(1, [0.0]), update(2, [4.0])]).delta.item() == 2
    opposed = [update(1, [1.0], examples=3), update(2, [-1.0])]
    assert combined("iflf", opposed).delta.item() == 0.5
    with pytest.raises(BadUpdate, match="from 0 to 1"):
        combined("iflf", [update(1, [1.0], metrics={"accuracy": 93.5})])


@pytest.mark.parametrize("name", [name for name in AGGREGATORS.pieces if not AGGREGATORS.build(name).tailors])
def test_every_aggregator_ignores_arrival_order_and_starts_afresh(name):
    rows = random_rows(7, 1000)
    updates = [update(i, rows[i], examples=i + 1, statistics=rows[i, :5].abs()) for i in range(7)]
    first, aggregator = combined(name, updates), fitted(name, updates)
    aggregator.add(update("stray", rows[0] * 100, statistics=torch.ones(5)))
    aggregator.reset()
    for each in reversed(updates):
        aggregator.add(each)
    second = aggregator.result()
    assert torch.equal(first.delta, second.delta)
    assert torch.equal(first.statistics, second.statistics)


def test_a_robust_rule_guards_the_buffers_too():
    values = [1.0, 2.0, 3.0, 4.0, 5.0, 1e30]
    updates = [
        update(i, [0.0], statistics=torch.tensor([v]), counters=torch.tensor([min(int(v), 2**60)]))
        for i, v in enumerate(values)
    ]
    result = combined("krum", updates)
    assert (result.statistics.item(), result.counters.item()) == (3.5, 3)


def test_staleness_functions():
    assert STALENESS.build("constant")(9) == 1
    assert STALENESS.build("polynomial")(3) == 0.5
    assert STALENESS.build("polynomial:a=2")(1) == 0.25
    assert [STALENESS.build("hinge")(age) for age in (0, 4, 5, 6)] == [1, 1, 1 / 11, 1 / 21]


def test_server_momentum_and_adam_match_their_recurrences():
    momentum, adam = SERVER_STEPS.build("sgd:lr=0.5,momentum=0.9"), SERVER_STEPS.build("adam:lr=0.1")
    ours = [torch.ones(1), torch.ones(1)]
    velocity = mean = square = 0.0
    expected = [1.0, 1.0]
    for delta in (0.3, -0.1, 0.2):
        ours = [step.apply(w, torch.tensor([delta])) for step, w in zip((momentum, adam), ours, strict=True)]
        velocity = 0.9 * velocity + delta
        mean, square = 0.9 * mean + 0.1 * delta, 0.99 * square + 0.01 * delta**2
        expected = [expected[0] + 0.5 * velocity, expected[1] + 0.1 * mean / (math.sqrt(square) + 1e-3)]
    assert [w.item() for w in ours] == pytest.approx(expected)


def test_qhm_follows_its_definition():
    step, weights = SERVER_STEPS.build("qhm:lr=2,nu=0.7,momentum=0.9"), torch.zeros(1)
    mean = expected = 0.0
    for delta in (1.0, -3.0, 0.5):
        weights = step.apply(weights, torch.tensor([delta]))
        mean = 0.9 * mean + 0.1 * delta
        expected += 2 * (0.3 * delta + 0.7 * mean)
    assert weights.item() == pytest.approx(expected)
