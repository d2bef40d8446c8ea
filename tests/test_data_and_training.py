import copy

import numpy as np
import pytest
import torch
from hospitals import population_of
from sklearn import metrics
from torch import nn

from fedcore.client.redaction import for_the_server
from fedcore.completion import make_job
from fedcore.data import PARTITIONS, Rows
from fedcore.data.splits import deal
from fedcore.errors import BadData, Refused
from fedcore.messages import Task
from fedcore.preparation import Target
from fedcore.training import LOCAL_RULES
from fedcore.training.evaluation import outputs_for
from fedcore.training.loop import Minibatches, train
from fedcore.training.objectives import objective_for
from fedcore.training.recipe import Recipe

THREE = objective_for(Target(name="y", task="classification", classes=("a", "b", "c")))


def blobs(count, classes=3, seed=0):
    random = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (count,), generator=random)
    return Rows(torch.randn(count, 4, generator=random) + 2 * nn.functional.one_hot(labels, 4), labels)


def run(model, rows, local="plain", **settings):
    recipe = Recipe.of(make_job(settings), Task(id=0, kind="train", round=1), len(rows), len(rows))
    return train(
        Minibatches(model, rows.for_model(model), THREE, recipe, 1),
        recipe,
        LOCAL_RULES.build(local),
        1,
        lambda: False,
    ).loss


@pytest.mark.parametrize(
    "spec",
    ["iid", "dirichlet:alpha=1e-300", "dirichlet:alpha=100", "unequal:sigma=20", "shards:per_client=1"],
)
@pytest.mark.parametrize("sites", [1, 7, 100, 1000])
def test_a_partition_uses_every_row_once_and_starves_no_site(spec, sites):
    shares = PARTITIONS.build(spec)(np.arange(1000) % 10, sites, np.random.default_rng(0))
    assert sorted(np.concatenate(shares)) == list(range(1000))
    assert len(shares) == sites
    assert min(map(len, shares)) >= min(10, 1000 // sites)


def test_the_default_sites_are_not_iid():
    sites = map(population_of("digits").samples, range(10))
    counts = [np.bincount(site.table["label"].values.astype(int)) for site in sites]
    assert np.mean([count.max() / count.sum() for count in counts]) > 0.25


@pytest.mark.parametrize("sizes", [[500, 300, 23], [1] * 40, [1], [2, 3]])
def test_the_split_is_80_10_10_in_every_class(sizes):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    folds = deal(labels, None, np.random.default_rng(0))
    assert 0 in folds
    for part in (labels[folds == 1], labels[folds == 2]):
        assert abs(len(part) - len(labels) / 10) < 1
        assert np.abs(np.bincount(part, minlength=len(sizes)) - np.array(sizes) / 10).max() < 1


def test_shards_give_each_site_few_classes_or_say_why_not():
    labels, shards = np.arange(1000) % 10, PARTITIONS.build("shards:per_client=2")
    assert max(len(set(labels[rows])) for rows in shards(labels, 20, np.random.default_rng(0))) == 2
    with pytest.raises(Refused, match="cannot be cut into 1,200 shards"):
        shards(labels, 600, np.random.default_rng(0))


def test_natural_sites_stay_whole_when_there_are_fewer_clients():
    origins = np.repeat(np.arange(30), np.arange(1, 31))
    shares = PARTITIONS.build("natural")(origins, 4, np.random.default_rng(0))
    assert sum(len(set(origins[rows])) for rows in shares) == 30
    assert np.ptp(list(map(len, shares))) <= 3


@pytest.mark.parametrize(("optimizer", "mu"), [("sgd", 0), ("adam", 0), ("sgd", 0.7)])
def test_training_matches_a_torch_loop(optimizer, mu):
    rows, ours = blobs(20), nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
    theirs, anchors = copy.deepcopy(ours), [p.detach().clone() for p in ours.parameters()]
    run(ours, rows, f"prox:mu={mu}", optimizer=optimizer, lr=0.05, epochs=5, batch_size=20, penalty=4)
    step = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[optimizer](theirs.parameters(), lr=0.05)
    for _ in range(5):
        step.zero_grad()
        pull = sum((p - a).square().sum() for p, a in zip(theirs.parameters(), anchors, strict=True))
        penalty = 4 / 20 / 2 * (theirs[0].weight.square().sum() + theirs[2].weight.square().sum())
        (nn.functional.cross_entropy(theirs(rows.inputs), rows.labels) + mu / 2 * pull + penalty).backward()
        step.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_every_precision_learns(dtype, optimizer):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3)).to(dtype)
    run(model, blobs(200), optimizer=optimizer, epochs=8)
    assert run(model, blobs(200), optimizer=optimizer) < 0.5
    assert all(p.dtype == dtype for p in model.parameters())


@pytest.mark.parametrize("count", [1, 3, 17])
def test_batchnorm_trains_on_less_than_a_batch_and_on_a_lone_last_row(count):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    before = model[0].weight.clone()
    assert np.isfinite(run(model, blobs(count), batch_size=16))
    assert model[0].weight.isfinite().all()
    assert not torch.equal(model[0].weight, before)
    assert outputs_for(model, blobs(0), 3).shape == (0, 3)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_scores_from_sums_equal_scikit_learn_on_the_pooled_rows(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    torch.manual_seed(0)
    model, sites = nn.Linear(4, 3), [blobs(count, seed=count) for count in (0, 7, 300, 500)]
    run(model, blobs(30), epochs=1)
    labels = torch.cat([site.labels for site in sites])
    chances = model(torch.cat([site.inputs for site in sites])).softmax(dim=1).detach()
    model.to(device)
    sums = [THREE.sums(outputs_for(model, site.for_model(model), 3), site.labels) for site in sites]
    assert list(map(THREE.rows_in, sums)) == [0, 7, 300, 500]
    assert THREE.rows_in(sums[3] | {"ranks": sums[2]["ranks"]}) is None
    scores = THREE.scores({name: sum(each[name] for each in sums) for name in sums[0]})
    macro = metrics.precision_recall_fscore_support(labels, chances.argmax(dim=1), average="macro")[:3]
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(labels, chances.argmax(dim=1)))
    assert [scores[name] for name in ("precision", "recall", "f1")] == pytest.approx(macro)
    assert scores["auc"] == pytest.approx(metrics.roc_auc_score(labels, chances, multi_class="ovr"), abs=3e-3)


@pytest.mark.parametrize("spread", [0.2, 1, 3])
def test_cox_loss_and_concordance_equal_their_definitions(spread):
    random = np.random.default_rng(0)
    risks = random.normal(0, spread, 400)
    times, events = np.ceil(300 * random.exponential(np.exp(-risks))), random.random(400) < 0.6
    scale = {"center": np.log1p(times).mean(), "scale": np.log1p(times).std()}
    cox = objective_for(Target(name="t", task="survival", **scale))
    outputs, labels = torch.tensor(risks)[:, None], torch.tensor(np.column_stack([times, events]))
    terms = [np.log(np.exp(risks[times >= times[i]]).sum()) - risks[i] for i in np.flatnonzero(events)]
    assert float(cox.loss(outputs, labels)) == pytest.approx(sum(terms) / 400)
    pairs = [
        risks[i] > risks[j]
        for i in np.flatnonzero(events)
        for j in range(400)
        if times[j] > times[i] or (times[j] == times[i] and not events[j])
    ]
    counts = sum(cox.sums(outputs[site::4], labels[site::4])["counts"] for site in range(4))
    assert cox.scores({"counts": counts})["c_index"] == pytest.approx(np.mean(pairs), abs=0.005)


def test_the_sums_of_a_few_test_rows_do_not_give_their_targets_away():
    sums = objective_for(Target(name="y", task="regression")).sums(torch.zeros(1, 1), torch.tensor([3.0]))
    assert sums["errors"][2:].tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("error", "told"),
    [
        (RuntimeError("CUDA out of memory"), "RuntimeError: CUDA out of memory"),
        (
            ValueError("could not convert string to float: 'A. Patient'"),
            "ValueError: could not convert string to float: ...",
        ),
        (BadData("row 7 has 'A. Patient'", "its column 'age' is wrong"), "its column 'age' is wrong"),
        (KeyError("O'Patient"), "KeyError: ..."),
        (ValueError("bad row [63, 1.0, 145]\nsecond line"), "ValueError: bad row ..."),
        (ValueError("age 63 on 2020-01-02 isn't valid"), "ValueError: age ... on ... isn't valid"),
    ],
)
def test_an_error_reaches_the_server_without_the_values_in_it(error, told):
    assert for_the_server(error) == told
