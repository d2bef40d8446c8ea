"""Drift correction, personal models and distillation, against the papers' formulas in plain PyTorch."""

import copy
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas
import pytest
import torch
from federation import WAIT, adding
from planted import planted, public_digits
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

import fedcore
from fedcore.aggregation import FedAvg, Update
from fedcore.client.worker import Worker
from fedcore.completion import make_job
from fedcore.data import Rows
from fedcore.data.population import SharedSet
from fedcore.errors import Refused
from fedcore.messages import Task
from fedcore.models import Binding
from fedcore.privacy.public import known_preparation
from fedcore.sim import locker
from fedcore.tables import Reading
from fedcore.training import LOCAL_RULES, Lesson
from fedcore.training.recipe import Recipe

LR, ROUNDS, SITES = 0.1, 3, 3
# Whole batches, so that a reference needs none of our random draws.
EXACT = {"clients": SITES, "rounds": ROUNDS, "lr": LR, "epochs": 2, "batch_size": 10**6, "baseline": False}
EXACT |= {"model": "mlp:hidden=8", "device": "cpu"}


class Squares:
    def loss(self, outputs, labels):
        return (outputs[:, 0] - labels).square().mean() / 2

    squared_losses = loss


@pytest.mark.parametrize(("local", "point"), [("plain", 0.8964), ("fednova", 0.4900), ("scaffold", 0.5000)])
def test_the_fixed_points_of_two_quadratics(local, point):
    model, rule = nn.Linear(1, 1, bias=False), LOCAL_RULES.build(local)
    binding = Binding(*rule.exchange(model, 0))
    layout, aggregator, states = binding.layout, rule.around(FedAvg()), [{}, {}]
    view = SimpleNamespace(layout=layout, model=layout.widen(binding.dump_whole()), rows={"0": 1, "1": 1})
    aggregator.attach(view)
    for _ in range(500):
        for site, steps in enumerate((1, 9)):
            binding.load(layout.narrow(view.model))
            rows, rule.state = Rows(torch.ones(1, 1), torch.tensor([float(site)])), states[site]
            recipe = Recipe("sgd", 0.01, 0, steps, 1)
            rule.train(Lesson(model, rows, Squares(), recipe, 0, lambda: False, Task(id=0, kind="train")))
            states[site], (weights, statistics, counters) = rule.state, layout.widen(binding.dump_whole())
            delta = weights - view.model.trainable
            aggregator.add(
                Update(site=str(site), delta=delta, statistics=statistics, counters=counters, examples=1)
            )
        result = aggregator.result()
        aggregator.reset()
        view.model = view.model._replace(
            trainable=view.model.trainable + result.delta, statistics=result.statistics
        )
    assert view.model.trainable.item() == pytest.approx(point, abs=1e-4)


class Reference:
    """The sites' rows and the initial model. A model is a dict of tensors."""

    def __init__(self, **options):
        shared = SharedSet(make_job(options), Reading())
        job = shared.complete(options, SITES)
        worker, population = Worker(job, known_preparation(job)), shared.divide(job)
        self.rows = [worker.enrol(str(n + 1), population.holding(n)).train for n in range(job.clients)]
        self.module, self.sizes = worker.model.train(), [len(rows) for rows in self.rows]
        self.start = {name: own.detach().clone() for name, own in worker.model.named_parameters()}

    def outputs(self, w, inputs):
        return torch.func.functional_call(self.module, w, (inputs,))

    def loss(self, site):
        return lambda w: functional.cross_entropy(
            self.outputs(w, self.rows[site].inputs), self.rows[site].labels
        )

    def mean(self, models, sizes=None):
        sizes = sizes or self.sizes
        return {
            k: sum(size * w[k] for size, w in zip(sizes, models, strict=True)) / sum(sizes) for k in models[0]
        }


def plus(w, other, times):
    return {name: own + times * other[name] for name, own in w.items()}


def descend(w, loss, steps=2, lr=LR, only=""):
    for _ in range(steps):
        gradient = torch.func.grad(loss)(w)
        w = {name: own - lr * gradient[name] * name.startswith(only) for name, own in w.items()}
    return w


def near(loss, anchor, mu):
    return lambda w: loss(w) + mu / 2 * sum((w[name] - anchor[name]).square().sum() for name in w)


def embed(w, inputs):
    return functional.linear(inputs, w["0.weight"], w["0.bias"]).relu()


def ditto(r):
    w, own = r.start, [r.start] * SITES
    for _ in range(ROUNDS):
        own = [descend(own[n], near(r.loss(n), w, 0.5)) for n in range(SITES)]
        w = r.mean([descend(w, r.loss(n)) for n in range(SITES)])
    return w, own


def finetune(r):
    w, _ = ditto(r)
    return w, [descend(descend(w, r.loss(n), 1, LR / 2), r.loss(n), 1, LR / 4) for n in range(SITES)]


def fedrep(r):
    own = [r.start] * SITES
    for _ in range(ROUNDS):
        own = [descend(descend(own[n], r.loss(n), 5, only="2."), r.loss(n), only="0.") for n in range(SITES)]
        body = {name: tensor for name, tensor in r.mean(own).items() if name.startswith("0.")}
        own = [w | body for w in own]
    return body, own


def pfedme(r):
    w = r.start
    for _ in range(ROUNDS):
        shared, own = [w] * SITES, [w] * SITES
        for n in [*range(SITES)] * 2:
            own[n] = descend(own[n], near(r.loss(n), shared[n], 3), 5)
            shared[n] = plus(shared[n], plus(shared[n], own[n], -1), -LR * 3)
        w = r.mean(shared)
    return w, own


def per_fedavg(r, exact=False):
    def adapted(w, n):
        return plus(w, torch.func.grad(r.loss(n))(w), -0.05)

    def step(w, n):
        if exact:  # through the inner step, by automatic differentiation
            return descend(w, lambda v: r.loss(n)(adapted(v, n)), 1)
        return plus(w, torch.func.grad(r.loss(n))(adapted(w, n)), -LR)

    w = r.start
    for _ in range(ROUNDS):
        w = r.mean([step(step(w, n), n) for n in range(SITES)])
    return w, [adapted(w, n) for n in range(SITES)]


def fedrod(r):
    w, heads = r.start, [{"2.weight": torch.zeros(10, 8), "2.bias": torch.zeros(10)}] * SITES
    for _ in range(ROUNDS):
        trained = [w] * SITES
        for n in [*range(SITES)] * 2:
            x, y, v = r.rows[n].inputs, r.rows[n].labels, trained[n]
            logits, prior = r.outputs(v, x), y.bincount(minlength=10).log()
            heads[n] = descend(
                heads[n],
                lambda h: functional.cross_entropy(logits + embed(v, x) @ h["2.weight"].T + h["2.bias"], y),
                1,
            )
            trained[n] = descend(v, lambda u: functional.cross_entropy(r.outputs(u, x) + prior, y), 1)
        w = r.mean(trained)
    return w, [w | plus(head, w, 1) for head in heads]


def fedamp(r):
    mixed = [r.start] * SITES
    for _ in range(ROUNDS):
        own = [descend(mixed[n], near(r.loss(n), mixed[n], 0.1)) for n in range(SITES)]
        apart = np.array([[float(near(lambda _: 0, a, 2)(b)) for b in own] for a in own])
        sigma = np.median(apart[np.triu_indices(SITES, 1)])
        alpha = sigma / (SITES - 1)
        xi = alpha / sigma * np.exp(-apart / sigma) * (1 - np.eye(SITES))
        mixed = [r.mean(own, row.tolist()) for row in xi + np.diag(1 - xi.sum(axis=1))]
    return r.mean(own), own


def fedproto(r):
    own, means = [r.start] * SITES, {}
    for _ in range(ROUNDS):
        sent = {}
        for n, (x, y) in enumerate((rows.inputs, rows.labels) for rows in r.rows):

            def loss(w):
                gaps = [(embed(w, x[y == c]) - mean).square().sum() for c, mean in means.items()]
                return r.loss(n)(w) + sum(gaps) / (8 * len(y))

            own[n] = descend(own[n], loss)
            for c in (c for c in range(10) if (y == c).sum() >= 10):
                sent.setdefault(c, []).append(embed(own[n], x[y == c]).mean(dim=0))
        means = {c: sum(held) / len(held) for c, held in sent.items()}
    return {}, own


def fedmd(r):
    public = torch.tensor(pandas.read_csv("public.csv").to_numpy() / 8 - 1).float()
    own, consensus = [r.start] * SITES, None
    for _ in range(ROUNDS):
        if consensus is not None:
            own = [descend(w, lambda v: functional.mse_loss(r.outputs(v, public), consensus), 1) for w in own]
        own = [descend(w, r.loss(n)) for n, w in enumerate(own)]
        consensus = sum(r.outputs(w, public) for w in own) / SITES
    return {}, own


def scaffold(r):
    zero = plus(r.start, r.start, -1)
    w, c, own = r.start, zero, [zero] * SITES
    for _ in range(ROUNDS):
        trained = []
        for n in range(SITES):
            shift = plus(c, own[n], -1)
            trained.append(descend(w, lambda v: r.loss(n)(v) + sum((v[k] * shift[k]).sum() for k in v)))
            own[n] = plus(plus(own[n], c, -1), plus(trained[n], w, -1), -1 / (2 * LR))
        w, c = r.mean(trained, [1] * SITES), r.mean(own, [1] * SITES)
    return w, []


@pytest.mark.parametrize(
    ("options", "reference"),
    [
        ({"local": "ditto:mu=0.5"}, ditto),
        ({"local": "finetune:epochs=2"}, finetune),
        ({"method": "fedrep"}, fedrep),
        ({"local": "pfedme:mu=3"}, pfedme),
        ({"local": "per-fedavg:alpha=0.05"}, per_fedavg),
        ({"method": "fedrod"}, fedrod),
        ({"method": "fedamp"}, fedamp),
        ({"local": "fedproto:width=8"}, fedproto),
        ({"local": "fedmd:rows=200,rate=1", "public": "public.csv"}, fedmd),
        ({"method": "scaffold"}, scaffold),
        ({"method": "scaffold", "secure_aggregation": True}, scaffold),
        ({"method": "fednova"}, lambda r: (ditto(r)[0], [])),  # equal steps give FedAvg
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else "",
)
def test_a_method_does_what_its_formulas_say(simulate, options, reference):
    public_digits()
    simulate(out="run", **EXACT, **options)
    shared, own = reference(Reference(**EXACT))
    slack = 1e-4 if "secure_aggregation" in options else 1e-5
    torch.testing.assert_close(load_file("run/model.safetensors"), shared, atol=slack, rtol=0)
    for site, weights in enumerate(own, start=1):
        torch.testing.assert_close(
            fedcore.load(f"run/site-{site}").module.state_dict(), weights, atol=slack, rtol=0
        )


def test_per_fedavgs_finite_difference_follows_the_true_meta_gradient(simulate):
    options = EXACT | {"model": "linear"}
    simulate(out="run", local="per-fedavg:alpha=0.05,hessian=true", **options)
    found, reference = load_file("run/model.safetensors")["weight"], Reference(**options)
    exact, first_order = ((found - per_fedavg(reference, way)[0]["weight"]).norm() for way in (True, False))
    assert exact < first_order / 50


@pytest.mark.parametrize("mu", [0, 0.5])
def test_fednova_divides_each_update_by_its_steps(simulate, tmp_path, mu):
    Path("spy.py").write_text(
        "import torch\ndef mean(rows):\n    torch.save(rows.clone(), 'updates.pt')\n    return rows[0]"
    )
    options = EXACT | {"rounds": 1, "batch_size": 50, "model": "linear"}
    simulate(local=f"prox:mu={mu}", aggregator="spy.py:mean", **options)
    simulate(out="run", local=f"fednova:mu={mu}", **options)
    reference = Reference(**options)
    sizes = torch.tensor(reference.sizes)
    steps, shares = 2 * (sizes / 50).ceil(), sizes / sizes.sum()
    normalisers = (1 - (1 - LR * mu) ** steps) / (LR * mu) if mu else steps
    moved = (shares @ steps) * (shares / normalisers) @ torch.load("updates.pt")
    found = plus(load_file("run/model.safetensors"), reference.start, -1)
    assert len(steps.unique()) > 1
    torch.testing.assert_close(
        torch.cat([found["bias"], found["weight"].flatten()]), moved, atol=1e-5, rtol=0
    )


def test_fedbn_shares_all_but_the_norms(simulate):
    options = EXACT | {"model": "mlp:hidden=8,norm=true"}
    simulate(out="run", method="fedbn", **options)
    r = Reference(**options)
    models = [copy.deepcopy(r.module) for _ in range(SITES)]
    for _ in range(ROUNDS):
        for model, rows in [*zip(models, r.rows, strict=True)] * 2:
            model.zero_grad()
            functional.cross_entropy(model(rows.inputs), rows.labels).backward()
            torch.optim.SGD(model.parameters(), LR).step()
        shared = r.mean([{k: v for k, v in m.state_dict().items() if not k.startswith("1.")} for m in models])
        for model in models:
            model.load_state_dict(shared, strict=False)
    torch.testing.assert_close(load_file("run/model.safetensors"), shared, atol=1e-5, rtol=0)
    for site, model in enumerate(models, start=1):
        torch.testing.assert_close(
            load_file(f"run/site-{site}/model.safetensors"), model.state_dict(), atol=1e-5, rtol=0
        )
    with pytest.raises(Refused, match="site's folder"):
        fedcore.load("run")


def test_feddf_moves_the_mean_towards_the_ensemble_and_without_a_rate_is_fedavg(simulate):
    options = EXACT | {"rounds": 1, "epochs": 30, "lr": 0.5, "public": public_digits()}
    simulate(out="still", local="feddf:lr=1e-12", **options)
    simulate(out="moved", local="feddf:epochs=30,lr=0.01", **options)
    r, public = Reference(**EXACT), torch.tensor(pandas.read_csv("public.csv").to_numpy() / 8 - 1).float()
    teachers = [descend(r.start, r.loss(n), 30, 0.5) for n in range(SITES)]
    ensemble = (sum(r.outputs(w, public) for w in teachers) / SITES).softmax(dim=1)
    still, moved = (load_file(f"{name}/model.safetensors") for name in ("still", "moved"))
    torch.testing.assert_close(still, r.mean(teachers), atol=1e-3, rtol=0)
    before, after = (
        functional.kl_div(r.outputs(w, public).log_softmax(1), ensemble, reduction="sum")
        for w in (still, moved)
    )
    assert after < before / 2


@pytest.mark.parametrize("method", ["fedproto", "fedmd", "feddf"])
def test_sites_with_different_architectures_learn_over_sockets_as_in_simulation(fed, simulate, method):
    options = {
        "method": method,
        "model": "mlp|mlp:hidden=32,layers=2|cnn:channels=4",
        "clients": 3,
        "rounds": 4,
    }
    options |= {"public": public_digits()} if method != "fedproto" else {}
    flags = [f"--{key}={value}" for key, value in options.items()]
    real = json.loads(fed.command("bench", "--json", "--no-report", "--out=run", *flags).ends().output)
    virtual = simulate(out="virtual", **options).summary
    assert min(real["accuracy"], virtual["accuracy"]) > 0.8
    for site, spec in enumerate(options["model"].split("|"), start=1):
        own = fedcore.load(next(fed.run.glob(f"site-{site}-*"))).module
        assert isinstance(own[1], nn.Conv2d) == spec.startswith("cnn")
        torch.testing.assert_close(own.state_dict(), fedcore.load(f"virtual/site-{site}").module.state_dict())


@pytest.mark.parametrize("method", ["scaffold", "fedrep", "fedamp", "clusterfl"])
def test_private_parts_survive_a_kill_of_the_site_and_the_server(fed, simulate, method):
    options = {"method": method, "clients": 3, "rounds": 7, "batch_size": 200, "device": "cpu"}
    options |= {"public": public_digits()} if method == "clusterfl" else {}
    fed.run_through_a_kill(options)
    virtual = simulate(out="virtual", **options).summary
    torch.testing.assert_close(fed.model, load_file("virtual/model.safetensors"))
    if method != "scaffold":
        own = next(fed.folder.glob("runs/site-1-*/model.safetensors"))
        torch.testing.assert_close(load_file(own), load_file("virtual/site-1/model.safetensors"))
        assert fed.summary["per_client"]["1"]["local_only"] == virtual["per_client"]["1"]["local_only"]


def test_the_report_sets_the_baselines_of_other_runs_beside_the_personal_score(simulate):
    options = planted("swapped", sites=4) | {"rounds": 10}
    summary = simulate(out="run", method="finetune", **options | {"report": True}).summary
    alone, together = (simulate(method=method, **options).summary["per_client"] for method in ("local", None))
    page = Path("run/report.html").read_text()
    for site, own in summary["per_client"].items():
        scores = [alone[site]["accuracy"], together[site]["accuracy"], own["accuracy"]]
        assert [own["local_only"], own["global"], own["personal"]] == scores
        assert f">{site}</td>" + "".join(f"<td>{score:.3f}</td>" for score in scores) in page
    assert summary["site_mean"] > np.mean([own["accuracy"] for own in together.values()]) + 0.03
    table, model = pandas.read_csv("planted.csv").query("site == 2"), fedcore.load("run/site-2")
    assert (model.predict(table).prediction == table.label).mean() > 0.93
    assert len(model.explain(table[:20]).importance) == len(summary["features"])


def test_states_that_spill_to_disk_give_the_same_result(simulate, monkeypatch):
    options = {"method": "ditto", "codec": "top-k", "rounds": 3, "per_round": 6, "batch_size": 64}
    expected, lockers, close = simulate(out="a", **options).summary, [], locker.Locker.close
    monkeypatch.setattr(locker, "MEMORY_BYTES", 100_000)
    monkeypatch.setattr(locker, "CHUNK_BYTES", 10_000)
    count = "SELECT count(DISTINCT key) FROM chunks"
    monkeypatch.setattr(
        locker.Locker, "close", lambda own: (lockers.extend(own._disk.execute(count)), close(own))
    )
    assert simulate(out="b", **options).summary["model_sha256"] == expected["model_sha256"]
    assert 10 < lockers[0][0] <= 30
    for site in range(1, 11):
        torch.testing.assert_close(
            *(load_file(f"{run}/site-{site}/model.safetensors") for run in "ab"), atol=0, rtol=0
        )


def test_private_and_frozen_layers_start_from_the_initial_file_in_a_simulation(simulate):
    simulate(out="first", rounds=3)
    save_file(load_file("first/model.safetensors"), "init.safetensors")
    summary = simulate(method="fedrep", init="init.safetensors", rounds=1, lr=1e-9).summary
    first = json.loads(Path("first/summary.json").read_text())
    assert summary["accuracy"] == first["accuracy"] > 0.7
    assert summary["per_client"]["1"]["local_only"] == first["per_client"]["1"]["accuracy"]


def test_a_loop_keeps_its_head_which_may_differ_and_survives_a_restart(fed):
    def model(outputs):
        layers = nn.ModuleDict({"body": nn.Linear(1, 1), "head": nn.Linear(1, outputs)})
        for parameter in layers.parameters():
            parameter.data.zero_()
        return layers

    fed.serve_external(2, 4, "--quorum=2")
    other = fed.site(2, adding(3), model(5), private=["head"])
    fed.site(
        1, lambda m, task: "leave" if task.round == 3 else adding(1)(m, task), model(2), private="head"
    ).result(WAIT)
    first = fed.site(1, adding(1), model(2), private="head").result(WAIT)
    fed.server.ends()
    assert (first.head.bias.tolist(), other.result(WAIT).head.bias.tolist()) == ([4] * 2, [12] * 5)
    assert {name: own.item() for name, own in fed.model.items()} == {"body.bias": 8, "body.weight": 8}
    with pytest.raises(Refused, match=r"no weights under 'haed'.*head"):
        fedcore.join(model(2), examples=1, private="haed")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"method": "scaffold", "optimizer": "adam"}, "not defined for --optimizer adam"),
        ({"method": "fednova", "mode": "async"}, "not defined for --mode async"),
        ({"method": "scaffold", "dp": "local:epsilon=8"}, "accounting does not cover"),
        ({"method": "ditto", "dp": "record:epsilon=8"}, "outside DP-SGD"),
        ({"method": "fedamp", "secure_aggregation": True}, "single updates"),
        ({"method": "clustered", "ledger": True}, "several models"),
        ({"baseline": True, "secure_aggregation": True}, "exact scores"),
        ({"method": "fedmd"}, "--public"),
        ({"method": "fedproto", "model": "linear"}, "means of raw rows"),
        ({"method": "fedbn", "model": "mlp"}, "norm=true"),
        ({"model": "mlp|cnn"}, "different architectures"),
        ({"local": "pfedme:mu=15"}, "diverges"),
    ],
)
def test_what_cannot_work_is_refused(simulate, options, reason):
    with pytest.raises(Refused, match=reason):
        simulate(**options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("local", sorted(LOCAL_RULES.pieces))
def test_cuda_gives_the_scores_of_the_cpu(simulate, local):
    public = public_digits() if local in ("fedmd", "feddf") else None
    cpu, cuda = simulate(
        local=local, device=["cpu", "cuda"], rounds=3, clients=3, lr=0.05, public=public
    ).summaries
    assert cuda["rejected"] == 0
    assert cuda["accuracy"] == pytest.approx(cpu["accuracy"], abs=0.03)
