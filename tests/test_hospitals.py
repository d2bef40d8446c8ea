"""From each site's own file to a prediction, with real processes."""

import io
import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from hospitals import patients, population_of
from sklearn import metrics

import fedcore
from fedcore.errors import Refused

SITES = ["east", "north", "south", "west"]


def write_four(folder, count=150):
    folder.mkdir(exist_ok=True)
    frames = {site: patients(count, seed) for seed, site in enumerate(SITES)}
    for site, frame in frames.items():
        frame.to_csv(folder / f"{site}.csv", index=False)
    return frames


def bench(fed, *options):
    process = fed.command("bench", "--json", "--speeds=equal", "--no-report", *options).ends()
    return [json.loads(line) for line in process.output.splitlines()]


def predicted(fed, *arguments):
    return pd.read_csv(io.StringIO(fed.command("predict", *arguments).ends().output))


def test_four_hospitals_train_from_untidy_files_and_the_model_predicts_elsewhere(fed):
    frames = write_four(fed.folder / "clean")
    frames["east"].to_csv(fed.folder / "east.csv", sep=";", decimal=",", encoding="cp1252", index=False)
    frames["north"].iloc[:, ::-1].to_excel(fed.folder / "north.xlsx", index=False, startrow=2)
    frames["south"].to_parquet(fed.folder / "south.parquet")
    frames["west"].to_csv(
        fed.folder / "west.tsv.gz", sep="\t", na_rep="?", index=False, date_format="%d/%m/%Y"
    )
    server = fed.serve("--clients", 4, "--target", "diagnosis", "--rounds", 25)
    joins = [fed.join(site, "--data", next(fed.folder.glob(f"{site}.*"))) for site in reversed(SITES)]
    for process in (server, *joins):
        assert "Left out (identifiers): 'Patient ID'" in process.ends().log
    assert fed.summary["accuracy"] > 0.85
    (clean,) = bench(fed, "--data=clean", "--target=diagnosis", "--rounds=25")
    assert clean["model_sha256"] == fed.summary["model_sha256"]

    elsewhere = fed.folder / "elsewhere"
    elsewhere.mkdir()
    shutil.copy(next(fed.folder.glob("runs/site-north-*/model.safetensors")), elsewhere / "model.safetensors")
    population = population_of(fed.folder / "clean", target="diagnosis")
    tests = pd.concat(frames[site].iloc[population.holding(share).test] for share, site in enumerate(SITES))
    tests.drop(columns="diagnosis").to_csv(elsewhere / "new.csv", index=False)
    result = predicted(fed, elsewhere / "model.safetensors", elsewhere / "new.csv", "--keep=patient_id")
    assert result["Patient ID"].tolist() == tests["Patient ID"].tolist()
    assert metrics.accuracy_score(tests.diagnosis, result.prediction) == pytest.approx(
        fed.summary["accuracy"]
    )
    np.testing.assert_allclose(result.filter(like="probability_").sum(axis=1), 1, atol=1e-5)

    model = fedcore.load(fed.run)
    from_frame = model.predict(tests)
    assert from_frame.index.equals(tests.index)
    np.testing.assert_allclose(from_frame.iloc[:, 1:], result.iloc[:, 2:], atol=1e-6)
    np.testing.assert_allclose(model.predict(tests[3:4]).iloc[:, 1:], from_frame.iloc[3:4, 1:], atol=1e-6)
    assert model.predict(tests.assign(weight=None, city="Nowhere")).notna().all(axis=None)
    with pytest.raises(Refused, match="no column 'age'"):
        model.predict(tests.drop(columns="age"))


def test_a_site_that_does_not_fit_is_named_and_the_run_waits_for_it_through_a_restart(fed):
    frames = write_four(fed.folder)
    frames["south"].assign(age="about forty").to_csv(fed.folder / "wrong.csv", index=False)
    options = ("--clients", 3, "--target", "diagnosis", "--rounds", 150)
    server = fed.serve(*options)
    joins = [fed.join(site, "--data", f"{site}.csv") for site in ("east", "north")]
    assert "about forty" in fed.join("south", "--data", "wrong.csv").ends(2).log
    server.says("Site south left: its column 'age' cannot be read as numbers")
    assert "Join with --data" in fed.join("south").ends(2).log
    joins.append(fed.join("south", "--data", "south.csv"))
    fed.reaches_round(2)
    server.kill()
    assert "forty" not in server.log + (fed.run / "events.jsonl").read_text()
    server = fed.serve(*options)
    joins.append(fed.join("west", "--data", "west.csv"))
    for process in (server, *joins):
        process.ends()
    assert list(fed.summary["per_client"]) == SITES
    assert np.sum(fed.summary["confusion"]) == 4 * 15


@pytest.mark.parametrize(
    ("server", "message"),
    [("--target=outcome", "no column 'outcome'"), ("--rounds=1", "Start the server with --target")],
)
def test_a_sites_file_is_never_silently_unused(fed, server, message):
    write_four(fed.folder)
    fed.serve(server)
    assert message in fed.join("east", "--data", "east.csv").ends(2).log


def test_sites_with_a_copy_of_the_servers_set_take_shares_and_another_takes_all_its_own(fed):
    write_four(fed.folder)
    server = fed.serve(
        "--data=east.csv", "--target=diagnosis", "--clients=3", "--partition=iid", "--rounds=1"
    )
    for site, file in enumerate(["east.csv", "east.csv", "west.csv"], start=1):
        fed.join(site, "--data", file)
    server.ends()
    assert [site["examples"] for site in fed.summary["per_client"].values()] == [40, 40, 120]


def test_regression_scores_match_the_predictions(fed):
    frame = patients(1500).assign(
        cost=lambda f: 1e4 + 300 * f.age + 5000 * (f.smoker == "never") + f.index % 7
    )
    frame.to_csv(fed.folder / "f.csv", index=False)
    options = {"target": "cost", "site_column": "city"}
    (summary,) = bench(fed, "--data=f.csv", "--target=cost", "--site-column=city", "--rounds=15", "--out=run")
    population = population_of(fed.folder / "f.csv", **options)
    assert list(summary["per_client"]) == ["Besançon", "Malmö", "Zürich"]
    tests = pd.concat(
        frame[frame.city == city].iloc[population.holding(share).test]
        for share, city in enumerate(population.names)
    )
    guesses = fedcore.load(fed.run).predict(tests).prediction
    assert summary["r2"] == pytest.approx(metrics.r2_score(tests.cost, guesses), abs=1e-5)
    assert summary["rmse"] == pytest.approx(metrics.root_mean_squared_error(tests.cost, guesses), rel=1e-3)
    assert summary["r2"] > 0.95 and "city" not in summary["features"]


def test_a_rare_class_is_found_and_its_probability_stays_true(fed):
    random = np.random.default_rng(0)
    x = random.normal(size=(12_000, 2))
    chance = 1 / (1 + np.exp(5 - 1.5 * x.sum(axis=1)))
    frame = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "ill": (random.random(12_000) < chance) * 1})
    frame[:4000].to_csv(fed.folder / "f.csv", index=False)
    options = (
        "--data=f.csv",
        "--target=ill",
        "--clients=3",
        "--partition=iid",
        "--rounds=30",
        "--model=linear",
    )
    bench(fed, *options, "--balance=0", "--balance=0.25", "--out=run")
    new = frame[4000:]
    plain, balanced = (fedcore.load(fed.run / f"balance={b}").predict(new) for b in ("0", "0.25"))
    assert (
        metrics.recall_score(new.ill, balanced.prediction)
        > 0.55
        > metrics.recall_score(new.ill, plain.prediction)
    )
    assert balanced.probability_1.mean() == pytest.approx(new.ill.mean(), rel=0.25)


def test_the_baselines_use_the_same_splits(fed):
    write_four(fed.folder / "sites", count=60)
    methods = [f"--method={method}" for method in ("fedavg", "pooled", "local")]
    results = bench(fed, "--data=sites", "--target=diagnosis", "--rounds=10", *methods, "--out=run")
    federated, pooled, local = results
    assert all(
        np.sum(r["confusion"], axis=1).tolist() == np.sum(local["confusion"], axis=1).tolist()
        for r in results
    )
    assert [site["examples"] for site in pooled["per_client"].values()] == [4 * 48, 0, 0, 0]
    assert [site["examples"] for site in federated["per_client"].values()] == [48] * 4

    frame = pd.read_csv(fed.folder / "sites/north.csv")
    tests = frame.iloc[population_of(fed.folder / "sites", target="diagnosis").holding(1).test]
    north, south = (fedcore.load(next(fed.run.glob(f"method=local/site-{s}-*"))) for s in ("north", "south"))
    own = north.predict(tests)
    assert (own.prediction == tests.diagnosis).mean() == pytest.approx(
        local["per_client"]["north"]["accuracy"]
    )
    assert not own.equals(south.predict(tests))
    assert "site's folder" in fed.command("predict", "run/method=local", "sites/north.csv").ends(2).log
    assert "only in bench and simulate" in fed.command("serve", "--method=pooled").ends(2).log


def test_a_model_file_runs_no_code_by_itself(fed):
    write_four(fed.folder / "sites", count=30)
    (fed.folder / "own.py").write_text("import torch\ndef net(i, o): return torch.nn.Linear(i, o)")
    bench(fed, "--data=sites", "--target=diagnosis", "--rounds=1", "--model=own.py:net", "--out=run")
    assert re.search("Pass --model", fed.command("predict", "run", "sites/east.csv").ends(2).log)
    assert len(predicted(fed, "run", "sites/east.csv", "--model=own.py:net")) == 30
