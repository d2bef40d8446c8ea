"""SHAP and LIME against closed forms and the libraries used in the plain way; and what they send."""

import itertools
import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shap
import torch
from hospitals import patients, population_of, real
from PIL import Image
from raw import RawServer
from scipy.stats import spearmanr

import fedcore
from fedcore.completion import make_job
from fedcore.errors import BadUpdate, Refused
from fedcore.explain.pooling import Pool
from fedcore.explain.sums import explanation_sums
from fedcore.identity import authority
from fedcore.preparing.encoding import encode_holding
from fedcore.programs.plan import make_plan

NORMED = (
    "from torch import nn\n"
    "def net(i, o): return nn.Sequential(nn.Linear(i, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, o))\n"
)


def planted(columns=10, rows=900):
    """`region` is constant within each site, so no site could find it from its own rows."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame({f"x{n}": 50 + 10 * random.normal(size=rows).round(2) for n in range(columns)})
    frame["site"] = random.choice(["a", "b", "c"], rows)
    frame["region"] = frame.site.map({"a": "hills", "b": "coast", "c": "coast"})
    frame["colour"] = random.choice(["red", "green", "blue"], rows, p=[0.5, 0.3, 0.2])
    slopes = np.append(0.3 * 0.6 ** np.arange(7), np.zeros(columns))[:columns]
    frame["y"] = (
        (frame.iloc[:, :columns] - 50) @ slopes + 4 * (frame.region == "hills") + (frame.colour == "red")
    )
    frame.to_csv("planted.csv", index=False)
    return frame, {"data": "planted.csv", "target": "y", "site_column": "site"}


def training_rows(options, preparation):
    population = population_of(**options)
    holdings = map(population.holding, range(population.job.clients))
    return [encode_holding(holding, preparation, None)[0] for holding in holdings]


def folded(values, preparation):
    ends = np.cumsum([feature.width for feature in preparation.features])
    return np.stack([part.sum(axis=1) for part in np.split(values, ends[:-1], axis=1)], axis=1)


@pytest.mark.parametrize("columns", [10, 140], ids=["coalitions", "gradients"])
def test_a_linear_model_matches_the_closed_form(simulate, columns):
    _, options = planted(columns)
    summary = simulate(model="linear", explain=True, rounds=20, **options).summary
    model = fedcore.load(summary["folder"])
    inputs = torch.cat([rows.inputs for rows in training_rows(options, model.preparation)])
    terms = (
        model.module.weight.detach() * (inputs - inputs.mean(dim=0))
    ).numpy() * model.preparation.target.scale
    expected = np.abs(folded(terms, model.preparation)).mean(axis=0)
    assert [summary["importance"][name] for name in summary["features"]] == pytest.approx(expected, rel=1e-3)
    assert set(list(summary["importance"])[:3]) == {"x0", "region", "x1"}


def test_federated_shap_ranks_like_shap_on_the_pooled_rows(simulate):
    _, options = planted()
    summary = simulate(explain=True, rounds=20, **options).summary
    model = fedcore.load(summary["folder"])
    inputs = torch.cat([rows.inputs for rows in training_rows(options, model.preparation)]).numpy()
    explainer = shap.KernelExplainer(
        lambda x: model.module(torch.tensor(x).float()).detach().numpy()[:, 0], inputs[::24]
    )
    values = explainer.shap_values(inputs[5::12], nsamples=200, l1_reg=False, silent=True)
    pooled = np.abs(folded(values, model.preparation)).mean(axis=0)
    assert spearmanr(pooled, [summary["importance"][name] for name in summary["features"]])[0] >= 0.95
    assert summary["shap_lime_agreement"]["spearman"] > 0.8
    found = json.loads(Path(summary["folder"], "explanation.json").read_text())
    region = found["features"].index("region")
    assert found["per_site"]["a"][region] > 1.5 * found["per_site"]["b"][region]
    assert max(found["disagreement"], key=found["disagreement"].get) == "a"


def test_one_row_adds_up_and_equals_brute_force_through_layernorm_and_gelu(simulate):
    Path("own.py").write_text(NORMED)
    frame = patients(400)
    frame.to_csv("f.csv", index=False)
    folder = simulate(data="f.csv", target="diagnosis", model="own.py:net", rounds=10, clients=2).summary[
        "folder"
    ]
    model = fedcore.load(folder, model="own.py:net")
    found = model.explain(frame.iloc[[7]])
    row, logs = found.row(0), np.log(model.predict(frame.iloc[[7]]).iloc[0, 1:].astype(float))
    own = f"probability_{row.attrs['prediction']}"
    assert row.attrs["base"] + row.shap.sum() == pytest.approx(logs[own] - logs.drop(own).mean(), abs=1e-3)
    pd.testing.assert_frame_equal(row, model.explain(frame).row(7), atol=1e-4)

    players = len(found.game.names)
    gates = list(itertools.product([0.0, 1.0], repeat=players))
    scores = found.game.scores(torch.tensor([0]), torch.tensor(gates)[:, None])[:, 0, logs.index.get_loc(own)]
    worth = dict(zip(gates, scores.tolist(), strict=True))
    for n, name in enumerate(found.game.names):
        gains = [
            (worth[(*g[:n], 1.0, *g[n + 1 :])] - worth[g]) / math.comb(players - 1, int(sum(g)))
            for g in gates
            if not g[n]
        ]
        assert row.shap[name] == pytest.approx(sum(gains) / players, abs=1e-4)


def test_the_command_speaks_in_original_units(fed, simulate):
    frame, options = planted(4)
    folder = simulate(model="linear", rounds=20, **options).summary["folder"]
    frame.loc[1, ["x0", "x1", "x2", "colour"]] = [80, 20, None, "red"]
    frame.drop(columns="y").to_csv("new.csv", sep=";", decimal=",", index=False)
    result = json.loads(
        fed.command("explain", folder, "new.csv", "--row=2", "--json", "--out=e").ends().output
    )
    features = result["rows"][0]["features"]
    assert (features["x0"]["value"], features["x2"]["condition"], features["colour"]["condition"]) == (
        "80,0",
        "missing",
        "is red",
    )
    assert float(features["x0"]["condition"].removeprefix("over ")) == pytest.approx(
        frame.x0.quantile(0.75), abs=1
    )
    assert features["x0"]["shap"] == pytest.approx(0.3 * 30, rel=0.1)
    assert features["x0"]["lime"] == pytest.approx(0.3 * (80 - frame.x0.nsmallest(675).mean()), rel=0.15)
    assert features["x1"]["lime"] < -3
    assert pd.read_csv("e/shap.csv").set_index("row").shap_x0[2] == pytest.approx(
        features["x0"]["shap"], rel=1e-3
    )
    assert "cannot be explained" in fed.command("explain", folder, "new.csv", "--row=901").ends(2).log


def test_an_attribution_map_finds_a_planted_patch(simulate):
    random = np.random.default_rng(0)
    for number in range(120):
        pixels = random.integers(60, 120, (40, 40), np.uint8)
        pixels[4:12, 16:24] = 255 * (number % 2)
        Path(f"pictures/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"pictures/{number % 2}/{number}.png")
    options = {"data": "images:pictures", "clients": 2, "partition": "iid", "rounds": 15, "batch_size": 8}
    summary = simulate(explain=True, **options).summary
    found = json.loads(Path(summary["folder"], "explanation.json").read_text())
    for own in (found["importance"], *found["trends"].values()):
        cells = np.reshape(own, (20, 20))
        assert cells[2:6, 8:12].sum() > 0.5 * np.abs(cells).sum()


@pytest.mark.parametrize(("data", "folder"), [("citation", "cora"), ("molecules", "moleculenet/BBBP.csv.gz")])
def test_graphs_get_feature_importance(simulate, data, folder):
    options = {"data": f"{data}:{real(folder)}", "rounds": 2, "explain": True, "workers": 1}
    summary = simulate(
        **options, **({"clients": 2} if data == "molecules" else {"model": "gcn:hidden=4"})
    ).summary
    assert len(summary["importance"]) == {"citation": 1433, "molecules": 7}[data]
    assert max(summary["importance"].values()) > 0


def test_no_row_and_no_single_attribution_is_on_the_wire(fed, simulate):
    frame, options = planted(6, rows=300)
    model = fedcore.load(simulate(model="linear", rounds=5, **options).summary["folder"])
    own = frame[frame.site == "a"].drop(columns="site").assign(x5=model.preparation.features[-1].center)
    own.iloc[:3, 5] = 99.25  # the only rows with any attribution to x5: a mean would give theirs away
    own.to_csv("own.csv", index=False)
    authority.init(fed.certs)
    server = fed.closing(RawServer(fed.certs))
    fed.port = server.port
    fed.join(1, "--data=own.csv")
    job = make_job({"target": "y", "model": "linear", "explain": True}).model_dump(mode="json")
    site = server.welcome(job, preparation=model.preparation.model_dump(mode="json"))
    site.receive("ready")
    weights = torch.cat([model.module.bias, model.module.weight[0]]).detach().numpy()
    site.send("task", {"trainable.float32": weights}, id=1, kind="explain")
    while (reply := site.receive())["type"] == "working":
        assert reply == {"type": "working", "tensors": {}}

    sent = reply.pop("tensors")
    assert {name: array.shape for name, array in sent.items()} == {
        "rows": (2,),
        "magnitudes": (2, 8),
        "trends": (2, 8),
        "agreement": (3,),
    }
    assert reply.keys() == {"type", "task", "seconds"}
    singles = model.explain(own).shap[["x0", "x1", "x2", "x3", "x4"]].abs().to_numpy()
    secrets = np.concatenate([singles.ravel(), own.select_dtypes("number").to_numpy().ravel()])
    numbers = np.abs(np.concatenate([sent["magnitudes"][0, 2:7], sent["trends"][0, 2:7]]))
    assert numbers.all()
    assert not np.isclose(numbers[:, None], secrets, rtol=1e-6, atol=0).any()
    assert sent["magnitudes"][0, -1] < 1e-3 * model.explain(own).shap.x5.abs().max() / len(own)


def test_a_tiny_site_tells_nothing_and_impossible_means_are_rejected(simulate):
    _, options = planted(4, rows=300)
    model = fedcore.load(simulate(model="linear", rounds=1, **options).summary["folder"])
    rows = training_rows(options, model.preparation)[0]
    few = type(rows)(rows.inputs[:9], rows.labels[:9])
    assert not any(
        sums.any() for sums in explanation_sums(model.module, few, model.preparation, 2, 0).values()
    )
    sums = explanation_sums(model.module, rows, model.preparation, 2, 0)
    for name, factor in (("magnitudes", math.nan), ("magnitudes", -1), ("rows", -1), ("trends", math.inf)):
        with pytest.raises(BadUpdate):
            Pool(model.preparation).add("1", 10, sums | {name: sums[name] * factor})


def test_a_loop_of_ones_own_cannot_be_explained():
    with pytest.raises(Refused, match="--explain needs"):
        make_plan(make_job({"model": "external", "explain": True}))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("columns", [10, 140])
def test_cuda_explains_as_the_cpu_does(simulate, columns):
    result = simulate(explain=True, rounds=3, device=["cpu", "cuda"], **planted(columns)[1])
    cpu, cuda = (run["importance"] for run in result.summaries)
    assert cuda == pytest.approx(cpu, abs=0.02)


def test_permutations_give_the_values_of_shaps_own_where_both_are_exact():
    import shap

    from fedcore.explain.shapley import estimator

    pairs = np.random.default_rng(0).normal(size=(12, 12))

    def game(coalitions):
        return np.einsum("si,ij,sj->s", coalitions, pairs, coalitions) + 3

    coalitions, weights = (own.double().numpy() for own in estimator(12, 60))
    theirs = shap.PermutationExplainer(game, lambda mask, row: (mask * row)[None])(
        np.ones((1, 12)), max_evals=60
    )
    assert np.allclose(weights @ game(coalitions), theirs.values[0])
    assert np.allclose(weights @ coalitions[:, :3].prod(axis=1) @ np.ones(12), 1)  # any game's values add up
