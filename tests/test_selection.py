"""Selectors against their definitions, worked out separately; and each in a run."""

import itertools
import json
import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import scipy.optimize
import torch
from federation import Vector, adding
from hospitals import population_of
from planted import public_digits
from raw import RawServer
from safetensors.torch import load_file

import fedcore
from fedcore.completion import make_job
from fedcore.data.dataset import dataset_of
from fedcore.errors import Refused
from fedcore.identity import authority
from fedcore.messages import Reply
from fedcore.preparing.encoding import encode_holding
from fedcore.selection import SELECTORS, Candidates, Site, ddqn

DIGITS = dataset_of("digits").preparation
RUNNABLE = [(name, mode) for name, piece in SELECTORS.pieces.items() for mode in piece.modes]


def candidates_of(round_number=10, **columns):
    """Sites 0, 1, ... from a list for each field. `loss` and the like go in their metrics."""
    candidates = Candidates()
    candidates.round = round_number
    for number, values in enumerate(zip(*columns.values(), strict=True)):
        own = dict(zip(columns, values, strict=True))
        metrics = {name: own.pop(name) for name in list(own) if name not in Site.__annotations__}
        defaults = {"examples": 100, "metrics": {k: v for k, v in metrics.items() if v is not None}}
        candidates.add(Site(str(number), number, number, **defaults | own))
    return candidates


def built(spec, **settings):
    selector = SELECTORS.build(spec)
    selector.check(make_job({"selector": spec, **settings}))
    selector.prepare(DIGITS)
    return selector


def chosen(selector, candidates, count, seed=0):
    return [site.number for site in selector.choose(candidates, count, np.random.default_rng(seed))]


def frequencies(selector, candidates, count, draws=2000):
    found = Counter(n for seed in range(draws) for n in chosen(selector, candidates, count, seed))
    return [found[number] / draws for number in range(len(candidates))]


def test_chance():
    sites = candidates_of(examples=[100, 200, 300, 400])
    assert frequencies(built("random"), sites, 2) == pytest.approx([0.5] * 4, abs=0.04)
    assert frequencies(built("poisson"), sites, 2) == pytest.approx([0.5 / (1 - 0.5**4)] * 4, abs=0.04)
    by_size, weights = built("by-size"), np.zeros(4)
    for seed in range(2000):
        for number in chosen(by_size, sites, 3, seed):
            weights[number] += by_size.weight(sites[number], 999)
    assert weights / 6000 == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.02)


def test_active_draws_from_the_top_by_the_exponential_of_its_value():
    sites = candidates_of(examples=[100, 400, 100, 100], loss=[5, 3, 1, None])
    odds = np.exp(0.1 * np.array([5 * 10, 3 * 20]))
    expected = 0.8 * np.append(odds / odds.sum(), [0, 0]) + 0.2 / 4
    assert frequencies(built("active:excluded=0.5,sharpness=0.1,uniform=0.2"), sites, 1) == pytest.approx(
        expected, abs=0.03
    )


def test_power_of_choice_takes_the_worse_of_two_drawn_by_size():
    shares = np.array([0.1, 0.2, 0.3, 0.4])
    sites, expected = candidates_of(examples=(1000 * shares).astype(int), loss=[4, 3, 2, 1]), np.zeros(4)
    for first, second in itertools.permutations(range(4), 2):
        expected[min(first, second)] += shares[first] * shares[second] / (1 - shares[first])
    selector = built("power-of-choice:d=2,loss=last", clients=4, per_round=1)
    assert frequencies(selector, sites, 1) == pytest.approx(expected, abs=0.03)


def test_ucb_ranks_by_its_discounted_index():
    random = np.random.default_rng(0)
    sizes, selector = random.integers(50, 150, 12), built("ucb")
    totals, times, rounds = np.zeros(12), np.zeros(12), 0
    for step in range(30):
        losses = random.uniform(1, 2, 12)
        sites = candidates_of(examples=sizes, loss=losses, loss_rms=np.hypot(losses, 0.3))
        picked = chosen(selector, sites, 3, step)
        if times.all():
            index = sizes * (totals / times + np.sqrt(2 * 0.3**2 * math.log(rounds) / times))
            assert sorted(picked) == sorted(np.argsort(-index)[:3])
        else:
            assert not times[picked].any()
        selector.learn(sites.at(picked))
        totals, times, rounds = 0.7 * totals, 0.7 * times, 0.7 * rounds + 1
        totals[picked], times[picked] = totals[picked] + losses[picked], times[picked] + 1


def test_oort_scores_and_explores_by_its_formula():
    sites = candidates_of(
        100,
        examples=[10, 20, 30, 40, 80],
        loss_rms=[1, 1, 2, None, None],
        seconds=[1, 4, 2, 2, 4],
        last_round=[4, 9, 1, 0, 0],
    )
    selector = built("oort:percentile=50")
    tried, untried = selector.scores(sites)
    bonus = math.sqrt(0.1 * math.log(100))
    expected = np.array([0 + bonus / 2, (0.2 + bonus / 3) / 4, 1 + bonus])
    assert tried[:3] == pytest.approx(expected)
    assert untried[3:] == pytest.approx([40, 20])
    assert frequencies(selector, sites, 1) == pytest.approx([0, 0, 0.8, 0.2 * 2 / 3, 0.2 / 3], abs=0.03)


def test_oorts_pacer_waits_longer_when_utility_stalls():
    selector, found = built("oort"), []
    for number, utility in enumerate([100, 50, 48, 400], start=1):
        selector.learn(candidates_of(loss=[utility]))
        selector.end_round(20 * number, None)
        found.append(selector.recall("percentile", 0))
    assert found == [10, 10, 15, 10]


@pytest.mark.parametrize("model", ["linear", "own.py:net"])
def test_the_utility_is_the_root_mean_square_of_single_rows(simulate, model):
    Path("own.py").write_text(
        "from torch import nn\ndef net(i, o): return nn.Sequential(nn.Linear(i, o), nn.Tanh())"
    )
    summary = simulate(model=model, clients=1, rounds=1, lr=1e-12).summary
    holding = population_of("digits", clients=1).holding(0)
    rows = encode_holding(holding, DIGITS, None)[0]
    outputs = fedcore.load(summary["folder"], model=model).module(rows.inputs)
    losses = torch.nn.functional.cross_entropy(outputs, rows.labels, reduction="none")
    assert summary["per_client"]["1"]["reported"]["loss_rms"] == pytest.approx(
        losses.square().mean().sqrt().item(), rel=1e-5
    )


def test_pyramid_fills_idle_time_and_thins_by_rank():
    sites = candidates_of(
        seconds=[5, 2, 1.1], transfer_seconds=[1, 1, 1], length=[1, 3, 2], last_round=[1] * 3
    )
    selector = built("pyramid")
    chosen(selector, sites, 3)
    assert [selector.terms(site)["work"] for site in sites] == pytest.approx([1, 4, 11])
    assert [1 - selector.terms(site)["kept"] for site in sites] == pytest.approx(
        [0.1 + 1 / 3, 0.1, 0.1 + 1 / 6]
    )


@pytest.mark.parametrize("seed", range(5))
def test_fedcs_follows_the_papers_loop(seed):
    compute, link = np.random.default_rng(seed).uniform(0.1, 2, (2, 20)) * [[4], [1]]
    left, expected, theta = list(range(20)), [], 0
    download = lambda sites: max((link[k] for k in sites), default=0)  # noqa: E731
    while left:
        k = min(
            left,
            key=lambda k: (
                download([*expected, k]) - download(expected) + link[k] + max(0, compute[k] - theta)
            ),
        )
        left.remove(k)
        if download([*expected, k]) + (later := theta + link[k] + max(0, compute[k] - theta)) < 7:
            expected, theta = [*expected, k], later
    assert built("fedcs").fitting(compute, link, 7).tolist() == expected


def test_tifl_keeps_to_one_tier_and_turns_to_the_worst_when_the_score_stalls():
    sites, selector = (
        candidates_of(seconds=np.arange(1.0, 10), score=[0.5] * 3 + [0.9] * 3 + [0.1] * 3),
        built("tifl:tiers=3", rounds=10**6),
    )
    assert all(len({number // 3 for number in chosen(selector, sites, 2, seed)}) == 1 for seed in range(50))
    assert frequencies(selector, sites, 3)[::3] == pytest.approx([1 / 3] * 3, abs=0.04)
    for number in (10, 20):
        selector.end_round(number, 0.7)
    assert frequencies(selector, sites, 3)[::3] == pytest.approx([2 / 6, 1 / 6, 3 / 6], abs=0.04)
    assert frequencies(built("tifl:tiers=3", rounds=7), sites, 3, draws=14)[::3] == pytest.approx(
        [8 / 14, 4 / 14, 2 / 14]
    )


def told(selector, sites, histograms):
    for question in next(selector.questions(sites, 1, None)):
        counts = torch.zeros(10, dtype=torch.int64)
        counts[:3] = torch.tensor(histograms[question.site.number])
        selector.heard(question, Reply(task=0), {"counts": counts})


def test_haccs_takes_the_fastest_of_each_kind():
    sites, selector = candidates_of(seconds=[3, 1, 2, 6, 4, 8], loss=[1, 1, 1, 3, 3, 3]), built("haccs")
    told(selector, sites, [[50, 2, 0], [48, 3, 0], [51, 1, 0], [0, 3, 60], [0, 2, 61], [0, 4, 57]])
    weights = np.array([(1 - 2 / 6) / 2 + 1 / 4 / 2, 0 + 3 / 4 / 2])
    first, second = weights / weights.sum()
    assert frequencies(selector, sites, 1) == pytest.approx([0, first, 0, 0, second, 0], abs=0.03)


def test_hybrid_asks_only_volunteers_for_balanced_rows_and_evens_out_the_classes():
    sites, selector = (
        candidates_of(shares_rows=[True, False, True, False], seconds=[1.0] * 4),
        built("hybrid:per_class=30"),
    )
    told(selector, sites, [[50, 10, 0], [0, 0, 90], [40, 40, 5], [60, 0, 0]])
    _, asked = selector.questions(sites, 1, None)
    assert {q.site.id: q.terms["wanted"][:3] for q in asked} == {"0": (30, 10, 0), "2": (0, 20, 5)}
    assert chosen(selector, sites, 2) == [2, 1]


def test_trust_scores_follow_the_table():
    selector = built("trust:battery=0.2,top=1", clients=6, per_round=3)
    sites = candidates_of(
        turns=[2, 10, 3, 2, 1, 0],
        updates=[2, 9, 2, 0, 0, 0],
        rejected=[0, 0, 0, 0, 1, 0],
        battery=[1, 1, 0.1, 1, 1, None],
    )
    assert selector.scores(sites).tolist() == [66, 100, 58, 18, 34, 50]
    picked = chosen(selector, sites, 3)
    assert not {2, 3} & set(picked)
    assert selector.scores(sites)[[2, 3]].tolist() == [59, 19]


def test_the_stackelberg_reward_is_the_servers_best_given_the_sites_best_answers():
    costs, selector = np.array([0.5, 1, 2, 30]), built("stackelberg:gain=5", clients=4, epochs=1)

    def errors(rate):
        def regret(error, cost):
            return -cost * math.log(error) - rate * (1 - error)

        return np.array(
            [scipy.optimize.minimize_scalar(regret, bounds=(1e-6, 1), args=(c,)).x for c in costs]
        )

    def loss(rate):
        effort = (1 - errors(rate)).sum()
        return rate * effort - 20 * math.log1p(effort)

    rate = min(np.linspace(0.6, 8, 150), key=loss)
    assert selector.reward(costs) == pytest.approx(rate, abs=0.05)
    sites = candidates_of(cost=costs)
    assert sorted(chosen(selector, sites, 4)) == [0, 1, 2]
    assert [selector.terms(site)["work"] for site in sites[:3]] == np.ceil(
        -2 * np.log(errors(rate)[:3])
    ).tolist()


def test_double_dqn_values_the_online_choice_by_the_target_and_learns_what_pays():
    online, target = torch.tensor([[[0, 0, 0, 1.0, 1, 2]], [[0, 0, 0, 1.0, 9, 5]]])
    assert ddqn.targets(online, target, torch.tensor([1.0]), torch.zeros(1, 3), 0.5).item() == 1 + 0.5 * 5
    sites = candidates_of(
        examples=[100] * 20 + [10] * 10,
        seconds=[1.0] * 10 + [20.0] * 10 + [1.0] * 10,
        battery=[0.01] + [1] * 29,
    )
    selector, picked = built("ddqn"), []
    for sites.round in range(1, 100):
        picked += chosen(selector, sites, 5, sites.round)
    assert 0 not in picked
    assert np.mean(np.array(picked[-150:]) < 10) > 0.8


def test_the_threshold_and_the_estimate():
    selector, weights = built("threshold"), [torch.tensor([8.0, 3.0])]
    for _ in range(3):
        weights.append(weights[-1] * torch.tensor([0.5, 1]) + torch.tensor([1.0, 0]))
        selector.aggregated(weights[-2], weights[-1] - weights[-2])
    selector.learn(candidates_of(length=[2, 4, 4, 4, 5, 5, 7, 9]))
    assert selector.terms(None) == {"threshold": 5 - 2}
    assert selector.stand_in(weights[-1]).tolist() == pytest.approx([1 - weights[-1][0].item() / 2, 0])


def test_balanced_weighs_its_four_factors():
    sites = candidates_of(
        10,
        loss=[1, 4, 1, 1, 1],
        seconds=[1, 1, 4, 1, 1],
        trust=[1, 1, 1, 0.5, 1],
        last_round=[9, 9, 9, 9, 7],
        turns=[1] * 5,
    )
    selector, odds = (
        built("balanced", rounds=1000),
        np.array([1, math.sqrt(2), 1 / 4, 1 / 4, (3.5 / 1.5) ** 2]),
    )
    assert frequencies(selector, sites, 1) == pytest.approx(odds / odds.sum(), abs=0.03)
    assert selector.terms(sites[2]) == {"seconds": 1, "work": 1}


@pytest.mark.parametrize(
    "name", [name for name in SELECTORS.pieces if name not in ("full", "safa", "fedat", "csafl", "clusterfl")]
)
def test_any_reports_give_a_valid_cohort(name):
    selector, random = built(name, clients=12, per_round=4), np.random.default_rng(0)
    selector.asks = False
    for step in range(500 if name == "oort" else 40):
        odd = lambda: random.choice([0, 0, math.nan, 1e300, -1, 1], 12).tolist()  # noqa: E731
        seconds = random.choice([0, 1e-9, 1], 12).tolist()
        sites = candidates_of(
            step + 1,
            loss=odd(),
            loss_rms=odd(),
            battery=odd(),
            cost=odd(),
            length=[0] * 12,
            seconds=seconds,
            last_round=[step] * 12,
        )
        picked = chosen(selector, sites, 4, step)
        assert 0 < len(picked) == len(set(picked))
        selector.learn(sites.at(picked))
        selector.end_round(step + 1, None)


@pytest.mark.parametrize(("name", "mode"), RUNNABLE)
def test_every_selector_trains_in_its_modes_and_nobody_holds_two_tasks(simulate, name, mode):
    options = {
        "clients": 10,
        "per_round": 10 if name in ("full", "safa") else 8,
        "rounds": 8,
        "volunteers": 0.2,
        "dropout": 0.05,
    }
    options["public"] = public_digits() if name == "clusterfl" else None
    result = simulate(selector=name, mode=mode, bandwidth="lognormal", partition="iid", workers=1, **options)
    assert result.summary["accuracy"] > 0.8
    assert result.summary["rejected"] == 0
    for _, own in result.events("update").groupby("site"):
        assert (own.began.to_numpy()[1:] >= (own.began + own.seconds).to_numpy()[:-1] - 1e-5).all()


@pytest.mark.parametrize(
    "selector",
    ["power-of-choice:loss=batch", "hybrid:seconds=1000,polled=1", "threshold", "significance", "ucb"],
)
def test_sockets_give_the_simulations_model(fed, simulate, selector):
    options = {
        "selector": selector,
        "clients": 5,
        "per_round": 5 if "hybrid" in selector else 3,
        "rounds": 5,
        "volunteers": 0.4,
    }
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    real = json.loads(fed.command("bench", "--json", "--no-report", *flags).ends().output)
    simulated = simulate(**options).summary
    torch.testing.assert_close(
        *(load_file(f"{run['folder']}/model.safetensors") for run in (real, simulated)), atol=1e-4, rtol=0
    )
    assert real["bytes_up"] == pytest.approx(simulated["bytes_up"], rel=0.03)


def test_the_selectors_that_go_by_time_work_over_sockets(fed):
    names = ["balanced", "pyramid", "fedcs", "tifl", "haccs", "trust", "ddqn", "stackelberg"]
    flags = ["--clients=4", "--per-round=2", "--rounds=6", "--partition=iid", "--json", "--no-report"]
    output = fed.command("bench", *flags, *(f"--selector={name}" for name in names)).ends().output
    runs = list(map(json.loads, output.splitlines()))
    assert [(run["accuracy"] > 0.8, run["rejected"]) for run in runs] == [(True, 0)] * len(names)


def test_only_the_most_significant_update_is_uploaded(fed):
    fed.serve_external(3, 2, "--selector=significance:most=1")
    fed.sites([adding(1), adding(-5), adding(2)], [Vector(100_000) for _ in range(3)])
    assert fed.model["w"].unique().tolist() == [-10]
    assert fed.summary["bytes_up"] == pytest.approx(3 * 400_000, rel=0.02)  # the first is the initial model


def test_speed_is_measured_and_resources_are_declared(fed):
    fed.serve_external(3, 3, "--per-round=2", "--selector=trust:memory=4,top=1")
    resources = [{"memory": 8}, {}, {"memory": 2}]
    sites = [fed.site(n + 1, adding(1, 0.2), examples=100, resources=own) for n, own in enumerate(resources)]
    assert all(site.result(60) for site in sites)
    fed.server.ends()
    first, _, third = fed.summary["per_client"].values()
    assert (first["updates"], third["updates"], third["resources"]) == (3, 0, {"memory": 2})
    assert 0 < first["rows_per_second"] <= 100 * 2 / 0.2
    assert first["mbps"] > 0
    assert "Did you mean 'memory'" in fed.join(4, "--resources=memroy=8").ends(2).log


@pytest.mark.parametrize("flags", [[], ["--share-rows"]])
def test_only_a_sites_own_flag_shares_its_rows(fed, flags):
    authority.init(fed.certs)
    server = fed.closing(RawServer(fed.certs))
    fed.port = server.port
    fed.join(1, *flags)
    job = make_job({"model": "linear", "selector": "hybrid", "volunteers": 1.0}).model_dump()
    line = server.welcome(job, preparation=DIGITS.model_dump())
    assert line.receive("ready")["shares_rows"] == bool(flags)
    line.send("task", id=1, kind="rows", wanted=[1] * 10)
    answer = line.receive("reply" if flags else "failure")
    assert list(answer["tensors"]) == ["inputs"] * len(flags)


def test_a_site_cannot_withhold_unasked(fed):
    fed.serve_external(2, 1)
    honest, lazy = fed.raw(1), fed.raw(2)
    honest.reply(honest.task())
    lazy.send("reply", task=lazy.task()["id"], examples=10, withheld=True)
    fed.server.says("site 2: it withheld its update unasked")


def test_balanced_follows_devices_whose_speed_changes(simulate):
    options = {
        "clients": 40,
        "per_round": 10,
        "rounds": 40,
        "goal": 0.9,
        "speed_change": 5,
        "seeds": 2,
        "workers": 1,
    }
    random, balanced = simulate(selector=["random", "balanced"], **options).table.itertuples()
    assert balanced.time_to_goal < random.time_to_goal / 2
    assert balanced.accuracy > random.accuracy - 0.01
    assert balanced.participation > random.participation


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"selector": "fedcs", "mode": "async"}, "whole cohorts"),
        ({"selector": "power-of-choice:loss=full", "mode": "semi-async"}, "needs --mode sync"),
        ({"selector": "power-of-choice:d=2"}, "at least --per-round"),
        ({"selector": "full", "per_round": 2}, "every site"),
    ],
)
def test_a_selector_without_a_meaning_is_refused(simulate, options, message):
    with pytest.raises(Refused, match=message):
        simulate(**options)


def test_a_straggler_that_answers_during_the_uploads_is_late_and_not_next_rounds(simulate):
    options = {"clients": 12, "buffer": 6, "rounds": 10, "bandwidth": "lognormal:sigma=0,up=1"}
    result = simulate(selector="significance", **options)
    assert result.summary["late"] > 0
    assert result.events("update").staleness.max() == 0


@pytest.mark.parametrize(
    ("selector", "aggregator"), [("ucb", "momentum+centered-clipping"), ("threshold", "auto")]
)
def test_a_resumed_run_gives_the_unbroken_runs_model(fed, simulate, selector, aggregator):
    options = {"selector": selector, "aggregator": aggregator, "clients": 5, "per_round": 3, "rounds": 12}
    fed.run_through_a_kill(options)
    unbroken = load_file(f"{simulate(**options).summary['folder']}/model.safetensors")
    torch.testing.assert_close(fed.model, unbroken, atol=1e-4, rtol=0)
