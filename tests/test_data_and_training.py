import copy

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn

from fedcore.client.redaction import for_the_server
from fedcore.data import PARTITIONS, Rows, site_splits
from fedcore.data.splits import stratified_split
from fedcore.job import make_job
from fedcore.models import inputs_for
from fedcore.training import LOCAL_RULES
from fedcore.training.evaluation import final_sums, validation_sums
from fedcore.training.loop import train
from fedcore.training.scores import classification_scores, consistent


def blobs(count, classes=3, seed=0):
    random = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (count,), generator=random)
    return Rows(torch.randn(count, 4, generator=random) + 2 * nn.functional.one_hot(labels, 4), labels)


def run(model, rows, local="plain", **settings):
    rows = Rows(inputs_for(model, rows.inputs), rows.labels)
    return train(model, rows, make_job(settings), LOCAL_RULES.build(local), seed=1, withdrawn=lambda: False)


@pytest.mark.parametrize("spec", ["iid", "dirichlet:alpha=0.001", "dirichlet:alpha=100"])
@pytest.mark.parametrize("sites", [1, 7, 100, 1000])
def test_a_partition_uses_every_row_once_and_starves_no_site(spec, sites):
    shares = PARTITIONS.build(spec)(np.arange(1000) % 10, sites, np.random.default_rng(0))
    assert sorted(np.concatenate(shares)) == list(range(1000))
    assert len(shares) == sites
    assert min(map(len, shares)) >= min(10, 1000 // sites)


def test_the_default_sites_are_not_iid():
    job = make_job({"clients": 10})
    counts = [site_splits(job, share).train.labels.bincount(minlength=10) for share in range(10)]
    assert np.mean([count.max() / count.sum() for count in counts]) > 0.25


@pytest.mark.parametrize("sizes", [[500, 300, 23], [1] * 40, [1], [2, 3]])
def test_the_split_is_80_10_10_in_every_class(sizes):
    labels = torch.repeat_interleave(torch.tensor(sizes))
    splits = stratified_split(Rows(torch.arange(len(labels)), labels), np.random.default_rng(0))
    assert sorted(torch.cat([part.inputs for part in splits]).tolist()) == list(range(len(labels)))
    assert len(splits.train) >= 1
    for part in splits[1:]:
        assert abs(len(part) - len(labels) / 10) < 1
        assert (part.labels.bincount(minlength=len(sizes)) - torch.tensor(sizes) / 10).abs().max() < 1


@pytest.mark.parametrize(("optimizer", "mu"), [("sgd", 0), ("adam", 0), ("sgd", 0.7)])
def test_training_matches_a_torch_loop(optimizer, mu):
    rows, ours = blobs(20), nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
    theirs, anchors = copy.deepcopy(ours), [p.detach().clone() for p in ours.parameters()]
    run(ours, rows, f"prox:mu={mu}", optimizer=optimizer, lr=0.05, epochs=5, batch_size=20)
    step = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[optimizer](theirs.parameters(), lr=0.05)
    for _ in range(5):
        step.zero_grad()
        pull = sum((p - a).square().sum() for p, a in zip(theirs.parameters(), anchors, strict=True))
        (nn.functional.cross_entropy(theirs(rows.inputs), rows.labels) + mu / 2 * pull).backward()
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
    assert validation_sums(model, blobs(0)) is None


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_scores_from_sums_equal_scikit_learn_on_the_pooled_rows(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    torch.manual_seed(0)
    model, sites = nn.Linear(4, 3), [blobs(count, seed=count) for count in (0, 7, 300, 500)]
    run(model, blobs(30), epochs=1)
    labels = torch.cat([site.labels for site in sites])
    chances = model(torch.cat([site.inputs for site in sites])).softmax(dim=1).detach()
    sums = [final_sums(model.to(device), Rows(s.inputs.to(device), s.labels.to(device)), 3) for s in sites]
    assert all(consistent(each, most_rows=500) for each in sums)
    assert not consistent(sums[3], most_rows=499)
    scores = classification_scores({name: sum(each[name] for each in sums) for name in sums[0]})
    macro = metrics.precision_recall_fscore_support(labels, chances.argmax(dim=1), average="macro")[:3]
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(labels, chances.argmax(dim=1)))
    assert [scores[name] for name in ("precision", "recall", "f1")] == pytest.approx(macro)
    assert scores["auc"] == pytest.approx(metrics.roc_auc_score(labels, chances, multi_class="ovr"), abs=3e-3)
    assert classification_scores(sums[0])["accuracy"] is None


@pytest.mark.parametrize(
    ("error", "told"),
    [
        (RuntimeError("CUDA out of memory"), "RuntimeError: CUDA out of memory"),
        (
            ValueError("could not convert string to float: 'A. Patient'"),
            "ValueError: could not convert string to float: ...",
        ),
        (KeyError("O'Patient"), "KeyError: ..."),
        (ValueError("bad row [63, 1.0, 145]\nsecond line"), "ValueError: bad row ..."),
        (ValueError("age 63 on 2020-01-02 isn't valid"), "ValueError: age ... on ... isn't valid"),
    ],
)
def test_an_error_reaches_the_server_without_the_values_in_it(error, told):
    assert for_the_server(error) == told
