"""Differential privacy: the accounting, the noise that is really added, and all that must not get out."""

import json
import math
import os
import signal
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas
import pytest
import torch
from federation import WAIT, Vector, adding, dying_in_round_five
from raw import RawServer, vector
from scipy import stats
from torch import nn

import fedcore
from fedcore.aggregation import Update
from fedcore.completion import make_job
from fedcore.data import Rows
from fedcore.data.population import SharedSet, hold
from fedcore.errors import Refused
from fedcore.identity import authority
from fedcore.keystream import Keystream
from fedcore.layout import Weights
from fedcore.messages import Task
from fedcore.preparation import InputSpec, Preparation, Target
from fedcore.privacy import accounting, promise_of
from fedcore.privacy.accounting import epsilon_of, exact_multiplier
from fedcore.privacy.budget import Budget, SiteBudget, Terms
from fedcore.privacy.central import NoisyMean
from fedcore.privacy.discretion import Discretion
from fedcore.privacy.promises import Central, Scheme, Steps
from fedcore.privacy.sgd import PrivateDescent, RowGradients
from fedcore.programs.plan import make_plan
from fedcore.selection import Candidates, Site
from fedcore.tables import Reading
from fedcore.training.objectives import objective_for

DATA = os.environ.get("FEDCORE_DATA")
SIZE = 40_000


def by_hand(releases, multiplier, delta=1e-5):
    """Epsilon without sampling, from the formula."""
    return min(
        releases * a / (2 * multiplier**2) + math.log(1 - 1 / a) - math.log(delta * a) / (a - 1)
        for a in range(2, 65)
    )


@pytest.mark.parametrize(
    ("scheme", "expected"),  # from dp-accounting 0.7.0; benchmarks/privacy.py compares many more
    [
        (Scheme("poisson", 0.01, 200, 1), 1.393),
        (Scheme("fixed", 0.01, 200, 1), 12.299),
        (Scheme("fixed", 0.01, 200, 2), 1.751),
        (Scheme(None, 1, 2, 1), 7.088),
        (Scheme(None, 1, 200, 1), 210.127),
    ],
)
def test_epsilon_is_that_of_dp_accounting(scheme, expected):
    assert epsilon_of(scheme.rdp(scheme.releases), 1e-5) == pytest.approx(expected, abs=1e-3)


def test_one_gaussian_release_gets_the_exact_noise():
    assert [exact_multiplier(epsilon, 1e-5) for epsilon in (1, 10)] == pytest.approx([3.731, 0.5], abs=1e-3)


@pytest.mark.parametrize(
    ("options", "sampling", "releases"),
    [
        ({}, "poisson", 200),
        ({"selector": "random", "dp": "central:epsilon=0.5"}, "fixed", 200),
        ({"selector": "random"}, None, 2),  # which needs less noise than that bound does
        ({"selector": "poisson", "deadline": 5}, None, 2),
        ({"selector": "balanced"}, None, 2),
        ({"secure_aggregation": True}, None, 2),
        ({"mode": "async"}, None, 2),
        ({"per_round": 10_000}, None, 200),
    ],
)
def test_sampling_is_counted_on_only_where_it_is_a_secret_draw(options, sampling, releases):
    job = make_job({"dp": "central:epsilon=8", "clients": 10_000, "per_round": 100, "rounds": 200} | options)
    scheme, target = (plan := make_plan(job)).noisy.scheme, promise_of(job).epsilon
    assert (scheme.sampling, scheme.releases, plan.hides_cohorts) == (sampling, releases, bool(sampling))
    assert 0.999 * target < epsilon_of(scheme.rdp(releases), 1e-5) <= target


def is_noise(values, deviation, shape="norm"):
    return stats.kstest(np.asarray(values, float) / deviation, shape).pvalue > 1e-7


@pytest.mark.parametrize(
    ("flags", "cohort"),
    [([], 3), (["--secure-aggregation"], 3), (["--mode=semi-async", "--buffer=3"], 3), (["--mode=async"], 1)],
)
def test_the_servers_noise_has_the_accounted_scale_and_no_seed(fed, flags, cohort):
    fed.serve_external(3, 4, "--dp=central:epsilon=3,clip=2,adapt=0", *flags)
    bodies = [lambda _, task: task.report(loss=0.123)] * 3
    fed.sites(bodies, [Vector(SIZE) for _ in bodies], examples=[1234, 2, 3])
    summary, releases = fed.summary, 12 // cohort
    multiplier = summary["privacy"]["multiplier"]
    assert is_noise(fed.model["w"], multiplier * 2 / cohort * math.sqrt(releases))
    assert summary["epsilon"] == pytest.approx(by_hand(4, multiplier)) == pytest.approx(3, abs=1e-3)
    assert (summary["delta"], summary["privacy_unit"]) == (1e-5, "client")
    assert [(own["updates"], own["examples"], own["reported"]) for own in summary["per_client"].values()] == [
        (4, 1, {})
    ] * 3
    assert not any("loss" in event for event in fed.events("round"))
    seeded = sum(Keystream.of(0, "central", version).normal(SIZE) for version in range(releases))
    assert abs(np.corrcoef(seeded, fed.model["w"])[0, 1]) < 0.03


@pytest.mark.parametrize("flags", [[], ["--secure-aggregation"], ["--codec=int8"]])
def test_no_site_moves_the_mean_by_more_than_the_bound_or_through_a_buffer(fed, flags):
    def body(step):
        def move(model, task):
            model.w.data += step
            model.seen += 5

        return move

    models = [Vector(1) for _ in range(3)]
    for model in models:
        model.register_buffer("seen", torch.ones(2))
    fed.serve_external(3, 1, "--dp=central:epsilon=1000,clip=3,adapt=0", *flags)
    fed.sites([body(1e6), body(1.5), body(math.nan)], models, examples=[900_000, 1, 1])
    assert float(fed.model["w"]) == pytest.approx((3 + 1.5) / 3, abs=6 * fed.summary["privacy"]["multiplier"])
    assert fed.model["seen"].tolist() == [1, 1] and fed.summary["rejected"] == 0


def test_the_bound_follows_the_median_length_and_its_noise_is_paid_for():
    rule = NoisyMean(Central(epsilon=1), Scheme(None, 1, 1, 1.0), 100, seed=0)
    assert rule.multiplier**-2 + (2 * 100 / 20) ** -2 == pytest.approx(1)
    nothing = torch.empty(0)
    rule.attach(overview := SimpleNamespace(model=Weights(torch.zeros(1), nothing, nothing)))
    for overview.version in range(80):
        for length in np.geomspace(0.5, 8, 100):
            delta = torch.tensor([length])
            rule.add(Update(site=str(length), delta=delta, statistics=nothing, counters=nothing, examples=1))
        rule.result()
        rule.reset()
    assert rule.bound == pytest.approx(2, rel=0.15)


@pytest.mark.parametrize("selector", ["poisson", "random"])
def test_a_draw_is_fair_and_nobody_stands_in_for_the_absent(selector):
    job = make_job({"dp": "central:epsilon=0.5", "clients": 1000, "per_round": 10, "selector": selector})
    lottery, here, random = make_plan(job).selector, Candidates(), np.random.default_rng(0)
    for number in range(500):
        here.add(Site(str(number), number))
    draws = [[site.id for site in lottery.choose(here, 10, random)] for _ in range(2000)]
    assert np.mean(list(map(len, draws))) == pytest.approx(5, abs=0.3)
    assert np.var(list(map(len, draws))) == pytest.approx(4.95 if selector == "poisson" else 2.48, rel=0.2)
    assert stats.chisquare(list(Counter(site for draw in draws for site in draw).values())).pvalue > 1e-7


def test_secret_cohorts_leave_no_trace_and_an_empty_one_gets_noise(fed):
    fed.serve_external(6, 12, "--dp=central:epsilon=1,clip=1,adapt=0", "--per-round=1", "--report")
    fed.sites([adding(0)] * 6, [Vector(SIZE) for _ in range(6)])
    summary = fed.summary
    assert summary["privacy"]["sampling"] == "poisson" and 0.999 < summary["epsilon"] <= 1
    assert is_noise(fed.model["w"], summary["privacy"]["multiplier"] * math.sqrt(12))
    assert not any(summary[key] for key in ("per_client", "updates", "bytes_up", "participation"))
    assert {*map(tuple, fed.events("round"))} == {("event", "round", "lr")} and not fed.events("update")
    assert (fed.run / "budget.jsonl").read_text().splitlines()[1:] == ['[""]'] * 12
    assert (
        not list(fed.run.glob("checkpoint.safe*"))
        and "Each site is hidden from all but the server" in (fed.run / "report.html").read_text()
    )


@pytest.mark.parametrize(
    "flags",
    [["--dp=central:epsilon=2"], ["--dp=central:epsilon=1", "--per-round=1"], ["--dp=local:epsilon=2"]],
)
def test_a_crash_refunds_nothing_and_the_run_ends_with_the_budget(fed, flags):
    turns = Counter()
    fed.serve_external(4, 8, *flags, entry=dying_in_round_five)
    sites = [fed.site(site, lambda *_, site=site: turns.update([site])) for site in range(1, 5)]
    fed.server.ends(-signal.SIGKILL)
    fed.serve_external(4, 8, *flags).ends()
    for site in sites:
        site.result(WAIT)
    assert fed.summary["rounds"] == 7 and max(turns.values()) <= 8 and fed.summary["epsilon"] <= 2
    assert "budget is used up after 7 rounds" in fed.server.log


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "async"},
        {"mode": "semi-async"},
        {"method": "fedcompass"},
        {"per_round": 3, "selector": "fedcs"},
    ],
)
def test_no_site_goes_beyond_its_turns_however_fast_it_is(simulate, options):
    for dp in ("central:epsilon=8,turns=3", "local:epsilon=8,turns=3"):
        summary = simulate(dp=dp, rounds=20, aggregator="fedavg", **options).summary
        assert max(own["updates"] for own in summary["per_client"].values()) == 3
        assert summary["rounds"] < 20 and summary["epsilon"] <= 8


class Curious:
    """A server that asks one site for whatever it likes."""

    def __init__(self, fed, **settings):
        authority.provide_local(fed.certs, ["1"], hosts=[])
        self.server, self.job = fed.closing(RawServer(fed.certs)), make_job(settings).model_dump(mode="json")
        fed.port, self.tasks = self.server.port, 0

    def welcome(self, **fields):
        self.site = self.server.welcome(self.job, **fields)
        return self.heard()

    def heard(self):
        while (message := self.site.receive())["type"] == "working":
            pass
        if message["type"] == "goodbye":
            self.site.close()
        return message

    def ask(self, kind, weights=None, **terms):
        self.tasks += 1
        self.site.send(
            "task", None if weights is None else vector(weights), id=self.tasks, kind=kind, **terms
        )
        return self.heard()


@pytest.mark.parametrize(
    ("noise", "deviation", "shape"),
    [("gaussian", 2 * 0.5 * math.sqrt(4) * 3.731, "norm"), ("laplace", 2 * 0.5 * 4, "laplace")],
)
def test_a_site_adds_its_own_noise_and_keeps_its_own_budget_across_restarts(fed, noise, deviation, shape):
    server = Curious(fed, model="external", rounds=4, dp=f"local:epsilon=1,clip=0.5,noise={noise}")
    sent = []
    for _ in range(2):
        site = fed.site(1, adding(1000), Vector(SIZE), examples=77, max_epsilon=1)
        assert server.welcome()["examples"] == 1
        sent += [server.ask("train", np.zeros(SIZE), round=1) for _ in range(2)]
        assert server.ask("upload")["type"] == "goodbye"
        with pytest.raises(fedcore.FedcoreError, match="trained weights"):
            site.result(WAIT)
    uploads = [reply["tensors"]["trainable.float32"] for reply in sent]
    assert all(is_noise(own, deviation, shape) for own in uploads) and len({own[0] for own in uploads}) == 4
    assert [reply.get("spent") for reply in sent] == [None, None, None, True]

    site = fed.site(1, adding(1), Vector(SIZE), max_epsilon=1, give_up=1)
    assert server.welcome()["spent"] and "used up" in server.ask("train", np.zeros(SIZE))["reason"]
    server.ask("finish", np.zeros(SIZE))
    site.result(WAIT)
    site = fed.site(1, adding(1), Vector(SIZE), out=fed.folder / "elsewhere")
    assert "lost the record" in server.welcome(again=True)["error"]
    site = fed.site(1, adding(1), Vector(SIZE), max_epsilon=1.5)
    assert server.welcome(run="1" * 16)["error"] == "its privacy budget has gone on other runs"
    with pytest.raises(Refused, match="Other runs have spent an epsilon of 1,"):
        site.result(WAIT)


@pytest.mark.parametrize(
    ("floor", "settings", "advice"),
    [
        ({"require_secure_aggregation": True}, {}, "add --secure-aggregation"),
        ({"require_secure_aggregation": True}, {"secure_aggregation": True, "quorum": 2}, "--quorum 3"),
        ({"require_secure_aggregation": 5}, {"secure_aggregation": True}, "--quorum 5"),
        ({"max_epsilon": 4}, {}, "must add --dp"),
        ({"max_epsilon": 4}, {"dp": "local:epsilon=8"}, "at most 4"),
        ({"max_epsilon": 4}, {"dp": "local:epsilon=1,delta=1e-3"}, "delta of at most 1e-05"),
        ({"max_epsilon": 4}, {"dp": "central:epsilon=1"}, "cannot check noise"),
        ({"max_epsilon": 4}, {"dp": "record:epsilon=1"}, "inside a site's own loop"),
        ({}, {"dp": "own.py:nothing"}, "no file"),
    ],
)
def test_a_site_refuses_a_job_below_its_floor_before_telling_anything(fed, floor, settings, advice):
    server = Curious(fed, model="external", **settings)
    site = fed.site(1, adding(1), **floor)
    assert advice in server.welcome()["error"]
    with pytest.raises(Refused):
        site.result(WAIT)


@pytest.mark.parametrize("reuses_a_layer", [False, True])
def test_dp_sgd_clips_each_rows_gradient_and_adds_the_stated_noise(reuses_a_layer):
    torch.manual_seed(0)
    first = [nn.Linear(60, 60)] * (1 + reuses_a_layer)
    model = nn.Sequential(*first, nn.Linear(60, 300), nn.LayerNorm(300), nn.Tanh(), nn.Linear(300, 3))
    rows = Rows(torch.randn(12, 60) * torch.logspace(-2, 1, 12)[:, None], torch.arange(12) % 3)
    objective, by_row = objective_for(Target(name="y", task="classification", classes=tuple("abc"))), []
    for inputs, label in zip(rows.inputs, rows.labels, strict=True):
        loss = nn.functional.cross_entropy(model(inputs), label)
        by_row.append(nn.utils.parameters_to_vector(torch.autograd.grad(loss, list(model.parameters()))))
    clip = float(torch.stack(by_row).norm(dim=1).median())
    clipped = torch.stack([own * min(1, clip / own.norm()) for own in by_row]).double()
    taking = RowGradients(
        model, Preparation(format="", inputs=InputSpec(kind="vectors", shape=(60,)), target=objective.target)
    )

    def gradients(*steps):
        descent = PrivateDescent(model, rows, objective, taking, Steps(*steps, clip), Keystream.of(0))
        return torch.stack([torch.cat([part.flatten() for part in parts]) for parts in descent])

    torch.testing.assert_close(gradients(1, 1, 10, 0)[0], clipped.sum(0) / 10, atol=1e-5, rtol=1e-4)
    assert is_noise(10 * gradients(1, 1, 10, 2.5)[0] - clipped.sum(0), 2.5 * clip)
    taken = torch.linalg.lstsq(clipped.T, gradients(200, 0.25, 1, 0).T).solution.round()
    assert taken.mean() == pytest.approx(0.25, abs=0.03)
    assert taken.sum(0).var() == pytest.approx(12 * 0.25 * 0.75, rel=0.3)  # by coin, not of a fixed size
    rows.inputs[0] = math.inf
    torch.testing.assert_close(gradients(1, 1, 1, 0)[0], clipped[1:].sum(0), atol=1e-4, rtol=1e-4)


def test_training_the_count_and_the_survey_add_up_to_epsilon():
    job = make_job({"target": "y", "dp": "record:epsilon=2", "rounds": 10, "epochs": 3, "batch_size": 50})
    steps = promise_of(job).steps(job, 1000, Task(id=0, kind="train", work=50))
    assert steps[:3] == (60, 0.05, 50)
    others = sum(accounting.gaussian(exact_multiplier(2 * share, 5e-6)) for share in (0.2, 0.2, 0.4, 0.25))
    assert 1.999 < epsilon_of(others + 600 * accounting.poisson(0.05, steps.multiplier), 5e-6) <= 2


def test_mapas_stages_grow_as_its_bounds_shrink_at_the_same_cost(simulate):
    job = make_job({"dp": "mapa:epsilon=8,theta=0.5,stage=2", "rounds": 14})
    steps = [promise_of(job).steps(job, 100, Task(id=0, kind="train", round=n)) for n in range(1, 15)]
    assert [own.clip for own in steps] == [1] * 2 + [0.5] * 4 + [0.25] * 8
    assert len({own.multiplier for own in steps}) == 1
    assert (
        simulate(dp="mapa:epsilon=8", mode="async", clients=2, rounds=4, partition="iid").summary["accuracy"]
        > 0.5
    )


def patients(rows, seed=0):
    random = np.random.default_rng(seed)
    frame = pandas.DataFrame(
        {
            "age": random.normal(50, 10, rows).round(),
            "cost": random.lognormal(6, 2, rows).round(2),
            "ward": random.choice(["East", "West"], rows),
        }
    )
    frame["ill"] = np.where(
        frame.age + 10 * (frame.ward == "East") + random.normal(0, 2, rows) > 55, "yes", "no"
    )
    frame.loc[:5, ["age", "ward", "ill"]] = 7654321, "Leper colony", "plague"
    return frame


def test_hospitals_agree_on_an_encoding_and_learn_and_nothing_rare_or_exact_gets_out(fed):
    fed.serve("--target=ill", "--clients=2", "--rounds=5", "--dp=record:epsilon=4", "--ledger")
    for site in (1, 2):
        patients(3000, site).to_csv(fed.folder / f"{site}.csv", index=False)
    sites = [fed.join(site, f"--data={site}.csv", "--max-epsilon=4") for site in (1, 2)]
    fed.server.ends()
    assert all(
        "class 'plague' are left out" in site.ends().log and "accuracy here" in site.log for site in sites
    )
    summary, model = fed.summary, fedcore.load(fed.run)
    assert (summary["epsilon"], summary["privacy_unit"], summary["f1"]) == (4, "record", None)
    assert summary["accuracy"] > 0.8 and summary["classes"] == ["no", "yes"]
    age, cost, ward = model.preparation.features
    assert age.center == pytest.approx(50, abs=2) and 7 < age.scale < 15
    assert ward.levels == ("East", "West") and cost.log
    released = b"".join(path.read_bytes() for path in fed.run.iterdir()).lower() + fed.server.log.encode()
    assert not any(word in released for word in (b"plague", b"leper", b'"loss"'))
    assert (
        model.predict(patients(500, 9)[6:]).prediction == patients(500, 9).ill[6:].to_numpy()
    ).mean() > 0.8


def test_a_site_tells_a_curious_server_each_noisy_figure_once_and_nothing_else(fed):
    patients(2000).to_csv(fed.folder / "own.csv", index=False)
    server = Curious(fed, target="ill", model="linear", rounds=2, dp="record:epsilon=0.5")
    preparation = {
        "format": "table",
        "inputs": {},
        "target": {"name": "ill", "task": "classification", "classes": ["no", "yes"]},
        "features": [{"name": "age", "kind": "number", "levels": ["32.0"]}],
    }
    told = []
    for _ in range(2):
        site = fed.join(1, "--data=own.csv", "--max-epsilon=1", "--share-rows")
        sums = server.welcome(preparation=preparation, question="sums")["findings"]
        server.site.send("welcome", run="0" * 16, share=0, job=server.job, preparation=preparation)
        rows, weights = server.heard()["examples"], np.zeros(4)
        trained = server.ask("train", weights, round=1)
        assert (
            trained.keys() == {"type", "task", "examples", "seconds", "tensors"} | {"spent"} & trained.keys()
        )
        told.append((sums, rows, server.ask("evaluate", weights)["tensors"]["tally"].tolist()))
        for kind in ("probe", "validate", "explain", "labels", "rows", "fetch"):
            with_weights = kind in ("probe", "validate", "explain")
            assert "privacy forbids" in server.ask(kind, weights if with_weights else None)["reason"]
        site.kill()
    assert told[0] == told[1] and told[0][0]["features"][0][0] % 1 and told[0][2][0] % 1
    (account,) = json.loads((fed.folder / "runs/site-1-budget.json").read_text())["runs"].values()
    assert account["turns"] == 2


def test_a_small_table_needs_public_rows_and_three_made_up_ones_will_do(simulate):
    patients(300).to_csv("all.csv", index=False)
    options = {"data": "all.csv", "target": "ill", "clients": 3, "partition": "iid", "rounds": 10}
    for dp in ("record:epsilon=1", "central:epsilon=8"):
        with pytest.raises(Refused, match="--public FILE"):
            simulate(dp=dp, **options)
    Path("public.csv").write_text("Age;cost;ward;ill\n35;100;East;no\n50;1000;West;yes\n65;9000;West;no\n")
    summary = simulate(dp="record:epsilon=8", public="public.csv", **options).summary
    assert summary["accuracy"] > 0.75 and fedcore.load(summary["folder"]).preparation.features[0].center == 50


def test_a_quantity_is_scaled_and_learnt_privately(simulate):
    frame = patients(6000)[6:]
    frame.assign(ill=1000 + 20 * frame.age + np.arange(len(frame)) % 7).to_csv("all.csv", index=False)
    options = {"data": "all.csv", "target": "ill", "clients": 3, "partition": "iid", "rounds": 5}
    assert simulate(dp="record:epsilon=8", secure_aggregation=True, **options).summary["r2"] > 0.8


@pytest.mark.skipif(not DATA, reason="needs FEDCORE_DATA")
def test_heart_disease_is_no_worse_than_flambys_figure(simulate):
    summary = simulate(data=f"heart:{DATA}/heart_disease", dp="record:epsilon=5,delta=1e-4").summary
    assert np.mean([own["accuracy"] for own in summary["per_client"].values()]) > 0.704


MODELS = """
from torch import nn
def normed(inputs, outputs):
    return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, 10))
class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 10)
    def forward(self, x):
        return self.layer(x.flatten(1)) + x.flatten(1) @ self.layer.weight.T
def bypassing(inputs, outputs):
    return Outer()
def mixing(inputs, outputs):
    return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64, track_running_stats=False), nn.Linear(64, 10))
"""


@pytest.mark.parametrize(
    ("dp", "model"),
    [("central", "normed"), ("record", "normed"), ("record", "mixing"), ("record", "bypassing")],
)
def test_a_model_that_would_leak_is_refused(simulate, dp, model):
    Path("models.py").write_text(MODELS)
    with pytest.raises(Refused, match="through its layer" if model == "bypassing" else "GroupNorm"):
        simulate(dp=f"{dp}:epsilon=8", model=f"models.py:{model}")


def test_a_loop_of_ones_own_cannot_leak_through_batch_norm(fed):
    fed.serve_external(1, 2, "--dp=local:epsilon=8")
    with pytest.raises(Refused, match="GroupNorm"):
        fed.site(1, lambda model, _: model(torch.randn(8, 2)) is None, nn.BatchNorm1d(2)).result(WAIT)


SECURE, CENTRAL, RECORD = (
    {"secure_aggregation": True},
    {"dp": "central:epsilon=8"},
    {"dp": "record:epsilon=8"},
)


@pytest.mark.parametrize(
    ("guard", "unsound"),
    [
        *[
            (SECURE, {"aggregator": rule})
            for rule in ("krum", "median", "auto", "iflf", "clip:norm=1+fedavg")
        ],
        *[(SECURE, {"codec": codec}) for codec in ("top-k", "int8", "polyline")],
        *[
            (SECURE, own)
            for own in ({"mode": "async"}, {"quorum": 1}, {"clients": 2}, {"keep_updates": True})
        ],
        *[(CENTRAL, {"aggregator": rule}) for rule in ("trimmed-mean", "dvw", "ca2fl")],
        *[
            (CENTRAL, own)
            for own in ({"ledger": True}, {"method": "iflf"}, {"codec": "sketch"}, {"split": "layerwise"})
        ],
        *[(RECORD, own) for own in ({"aggregator": "iflf"}, {"model": "external"}, {"split": "branches"})],
        *[
            (guard, own)
            for guard in (SECURE, CENTRAL, RECORD)
            for own in (
                *({"selector": name} for name in ("oort", "power-of-choice", "haccs", "threshold", "hybrid")),
                *({"explain": True}, {"modulation": "variance"}, {"local": "alone"}, {"codec": "skip"}),
            )
        ],
    ],
    ids=lambda options: ",".join(f"{key}={value}" for key, value in options.items()),
)
def test_an_unsound_combination_is_refused_with_an_alternative_that_works(guard, unsound):
    settings = {"clients": 10} | guard | unsound
    with pytest.raises(Refused) as refusal:
        make_plan(make_job(settings))
    assert refusal.value.fix and make_plan(make_job(settings | refusal.value.fix))


def test_a_sites_runs_add_up_but_a_server_that_stops_before_training_costs_nothing(tmp_path):
    def budget(run, most=8, job="one", rows=100):
        return SiteBudget(tmp_path / "budget.json", run, Terms(8, 1e-5, job, rows), most)

    first = budget("a")
    assert [first.once(name, lambda: 1) for name in ("rows", "levels")] == [1, 1]
    for other in ({"job": "two"}, {"rows": 101}):  # these could not be told the same
        with pytest.raises(Refused, match=r"an epsilon of 4\.8,"):
            budget("b", **other)
    with pytest.raises(Refused, match="joined the run with 100"):
        budget("a", rows=5000)
    again = budget("b")
    assert (again.once("levels", lambda: 2), again.spend_turn(1), budget("b").spend_turn(1)) == (
        1,
        True,
        False,
    )
    with pytest.raises(Refused, match="an epsilon of 8,"):  # the first server was only waiting
        first.spend_turn(1)
    assert budget("c", most=16).once("rows", lambda: 3) == 3
    again.path.write_text(again.path.read_text()[:-9])
    with pytest.raises(fedcore.FedcoreError, match="Restore it"):
        budget("b")


def test_a_budget_that_leaves_nothing_for_training_is_refused_at_once():
    with pytest.raises(Refused, match="nothing for training"):
        make_plan(make_job({"target": "y", "dp": "record:epsilon=500"}))
    for dp in ("record:epsilon=100", "record:epsilon=0.1,delta=2e-12"):
        assert make_plan(make_job({"target": "y", "dp": dp}))


@pytest.mark.skipif(not DATA, reason="needs FEDCORE_DATA")
def test_one_more_row_moves_no_other_between_training_and_test(tmp_path):
    lines = Path(DATA, "heart_disease/processed.cleveland.data").read_text().splitlines()
    job, budget, tests = make_job({"data": "heart", "dp": "record:epsilon=1"}), Budget(), []
    for count in (200, 201):
        (path := tmp_path / "processed.cleveland.data").write_text("\n".join(lines[:count]))
        holding = hold(SharedSet(job, Reading(), f"heart:{path}").whole(job), 0, "a")
        tests.append(
            Discretion(promise_of(job), job, "a", budget, seed=None, measured=False).divided(holding).test
        )
    assert set(tests[0]) <= set(tests[1]) <= {*tests[0], len(holding.samples) - 1} and len(tests[0])
