import json
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from federation import dying_in_round_five
from planted import planted, public_digits
from safetensors.torch import load_file
from scipy.spatial.distance import pdist, squareform
from scipy.special import softmax
from scipy.stats import entropy
from sklearn.decomposition import PCA

from fedcore.aggregation import FedAvg, Update
from fedcore.aggregation.groups import CLEAR, by_linkage, clear_groups
from fedcore.completion import make_job
from fedcore.layout import Weights
from fedcore.selection import SELECTORS, Site
from fedcore.selection.clusterfl import divergences, indicator

NONE = torch.empty(0)


def clusters_in(summary):
    return "".join(str(own["cluster"]) for own in summary["per_client"].values())


@pytest.mark.parametrize("method", ["clustered", "csafl", "clusterfl"])
@pytest.mark.parametrize(
    ("kind", "expected"), [("turned", "12" * 4), ("swapped", "12" * 4), ("alike", "1" * 8)]
)
def test_planted_groups_are_found_and_sites_that_are_alike_stay_together(simulate, method, kind, expected):
    public = public_digits() if method == "clusterfl" else None
    summary = simulate(method=method, baseline=False, public=public, rounds=30, **planted(kind)).summary
    assert clusters_in(summary) == expected
    assert summary["accuracy"] > (0.85 if method == "clusterfl" else 0.91)


def test_four_groups_are_found_by_cutting_again_and_beat_one_model(simulate):
    summary = simulate(method="clustered", rounds=30, **planted("turned", 12, 4)).summary
    assert clusters_in(summary) == "1234" * 3
    assert summary["site_mean"] > np.mean([own["global"] for own in summary["per_client"].values()]) + 0.05


def test_one_cluster_is_fedavg(simulate):
    simulate(out="a", aggregator="clusters:eps1=0", rounds=6, baseline=False)
    simulate(out="b", method="fedavg", rounds=6)
    torch.testing.assert_close(*(load_file(f"{run}/model.safetensors") for run in "ab"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dimensions", [2, 5, 50])
def test_noise_seldom_passes_for_groups(dimensions):
    random, found = np.random.default_rng(0), 0
    for sites in [4, 6, 10] * 30:
        distances = squareform(pdist(random.normal(size=(sites, dimensions)), "sqeuclidean"))
        found += clear_groups(distances, by_linkage(distances), CLEAR).any()
    assert found <= 4


@pytest.mark.parametrize("method", ["clustered", "csafl"])
def test_clusters_outlive_the_server_over_sockets(fed, monkeypatch, method):
    monkeypatch.chdir(fed.folder)
    options = {
        "clustered": "--aggregator=clusters:warmup=0,looks=1,eps1=9",
        "csafl": "--selector=csafl:warmup=2",
    }
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in planted("turned", 4).items()]
    flags += [options[method], "--rounds=12", "--no-baseline"]
    fed.serve(*flags, entry=dying_in_round_five)
    sites = [fed.join(site, "--data=planted.csv") for site in range(1, 5)]
    fed.server.ends(-signal.SIGKILL)
    for process in (fed.serve(*flags), *sites):
        process.ends()
    assert clusters_in(json.loads(Path("run/summary.json").read_text())) == "1212"
    one, two, three = (load_file(next(Path().glob(f"runs/site-{n}-*/model.safetensors"))) for n in (1, 2, 3))
    assert torch.equal(one["0.weight"], three["0.weight"])
    assert not torch.equal(one["0.weight"], two["0.weight"])


def attached(spec, **job):
    selector = SELECTORS.build(spec)
    selector.job = make_job(job)
    rule, model = selector.around(FedAvg()), Weights(torch.zeros(4), NONE, NONE)
    rule.overview = SimpleNamespace(
        weights=model.trainable, model=model, rounds=0, rows=dict.fromkeys("abc", 1)
    )
    return selector, rule


def fold(rule, **models):
    for site, model in models.items():
        rule.add(Update(site=site, delta=model, start=0 * model, statistics=NONE, counters=NONE, examples=1))
    rule.result()
    rule.reset()


def test_csafl_blends_single_updates_and_waits_for_a_member_that_is_too_stale():
    pacer, rule = attached("csafl:limit=2")
    rule.keep(0, torch.zeros(4), NONE)
    rule.remember(has_groups=1)
    pacer.training, pacer.waiting, expected = {"b", "c"}, ["a"], 0
    for staleness in range(2):
        assert pacer.due() == ["a"]
        fold(rule, a=torch.ones(4))
        expected += 0.6 * (staleness + 1) ** -0.5 * (1 - expected)
        assert rule.kept(0).trainable[0] == pytest.approx(expected)
    assert pacer.due() == []
    pacer.training, pacer.waiting = set(), ["a", "b", "c"]
    assert pacer.due() == ["a", "b", "c"]
    fold(rule, a=torch.ones(4), b=torch.zeros(4), c=torch.full([4], 5.0))
    assert rule.kept(0).trainable.tolist() == [2] * 4


def test_csafl_groups_by_latency_where_directions_agree():
    labels = SELECTORS.build("csafl:groups=2").grouped(np.ones((6, 6)), [1, 20, 1.2, 25, 0.9, 22])
    assert (labels == labels[0]).tolist() == [True, False] * 3


def test_clusterfl_takes_the_published_steps():
    random = np.random.default_rng(0)
    logits, models = 5 * random.normal(size=(3, 7, 4)), random.normal(size=(3, 4))
    chances = softmax(logits / 6, axis=2)
    apart = np.array([[entropy(p, q, axis=1).mean() for q in chances] for p in chances])
    components = PCA(2).fit_transform(apart)
    related = (components @ components.T).clip(min=0)
    related /= related.sum(axis=0)
    assert indicator(divergences(torch.tensor(logits))).numpy() == pytest.approx(related)

    selector, rule = attached("clusterfl:every=9,rho=0.003")
    rule.state |= {"relation": torch.tensor(related), **{f"dual/{site}": torch.zeros(4) for site in "abc"}}
    duals, (alpha, beta, rho) = 0, (1e-3, 5e-4, 3e-3)
    for _ in range(2):
        fold(rule, **dict(zip("abc", torch.tensor(models).float(), strict=True)))
        omega = (rho * related.T @ models - duals) / (rho - 2 * beta)
        duals += rho * (omega - related.T @ models)
    gradient = 2 * (alpha + rho / 2 * (related[1] ** 2).sum()) * models[1] - related[1] @ (
        duals + rho * omega
    )
    pull, anchor = selector.terms(Site("b", 1))["pull"], rule.model_for("b").trainable.numpy()
    assert pull * (models[1] - anchor) == pytest.approx(gradient, abs=1e-7)


def test_clusterfl_drops_the_site_whose_loss_alone_still_moves():
    selector, rule = attached("clusterfl")
    rule.remember(**{f"group/{site}": 0 for site in "abc"})
    for number in range(11):
        assert selector.details() == {"dropped": 0}
        losses = {"a": 1 - number / 1000, "b": number % 2, "c": 1}
        selector.learn(sites := [Site(site, 0, metrics={"loss": loss}) for site, loss in losses.items()])
    assert {site.id for site in selector.choose(sites, 3, np.random.default_rng(0))} == {"a", "c"}
