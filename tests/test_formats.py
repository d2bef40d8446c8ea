"""The published sets, from their own files; and splitting and fetching them."""

import gzip
import hashlib
import http.server
import json
import threading
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from hospitals import agree, patients, population_of, real
from PIL import Image
from test_hospitals import bench, predicted

import fedcore
from fedcore.data import fetching
from fedcore.data.labels import strata
from fedcore.data.samples import fingerprint
from fedcore.errors import FedcoreError, Refused
from fedcore.models import build_model
from fedcore.preparing.encoding import encode, encode_holding
from fedcore.training.evaluation import outputs_for


def holdings(population):
    return {name: population.holding(share) for share, name in enumerate(population.names)}


def test_heart_disease_is_split_as_flamby_splits_it():
    folder = real("heart_disease")
    published = pd.read_csv(folder / "flamby_split.csv").sort_values("line")
    sites = holdings(population_of(f"heart:{folder}"))
    assert list(sites) == ["cleveland", "hungarian", "switzerland", "va"]
    for name, holding in sites.items():
        assert (
            holding.test.tolist()
            == np.flatnonzero(published[published.center == name].fold == "test").tolist()
        )


@pytest.mark.parametrize(
    ("data", "score", "least", "options"),
    [
        ("heart:heart_disease", "accuracy", 0.775, ()),
        ("tcga:tcga_brca", "c_index", 0.82, ()),
        ("cicids:cicids2017/native", "attack_f1", 0.95, ("--rounds=30",)),
        ("citation:cora", "accuracy", 0.8, ("--rounds=20", "--workers=2")),
    ],
)
def test_the_defaults_learn_the_real_sets(fed, data, score, least, options):
    data_format, _, name = data.partition(":")
    (summary,) = bench(fed, f"--data={data_format}:{real(name)}", *options)
    assert summary[score] >= least


def test_cicids_loses_its_repeats_and_addresses_and_has_one_spelling_of_each_attack():
    folder = real("cicids2017/native")
    frames = [pd.read_csv(file, encoding="latin-1").iloc[:, -73:-1] for file in sorted(folder.iterdir())]
    population = population_of(f"cicids:{folder}")
    sites = holdings(population)
    assert list(sites) == ["Friday", "Monday", "Thursday", "Tuesday"]
    rows = sum(len(holding.samples) for holding in sites.values())
    distinct = len(pd.concat(frames).astype("float32").drop_duplicates())
    assert (
        distinct <= rows < sum(map(len, frames)) - 1000
    )  # the port, which is left out here, tells some apart
    preparation, *_ = agree(sites, population.job)
    attacks = [f"Web Attack - {name}" for name in ("Brute Force", "Sql Injection", "XSS")]
    assert list(preparation.target.classes) == ["BENIGN", *attacks]
    assert not {"Flow ID", "Source IP", "Source Port", "Timestamp"} & {f.name for f in preparation.features}
    random = np.random.default_rng(0)
    labels = torch.cat([encode_holding(holding, preparation, random)[0].labels for holding in sites.values()])
    assert (labels == 0).float().mean() == pytest.approx(0.5, abs=0.01)


def test_femnist_has_a_site_for_each_writer_and_drops_damaged_images(tmp_path):
    ink = [0.2] + [1.0] * 783
    for fold, count in (("train", 12), ("test", 2), ("all_data", 14)):
        users = {name: {"x": [ink] * count + [ink[:99]], "y": [7] * (count + 1)} for name in ("f2", "f1")}
        (tmp_path / fold).mkdir()
        (tmp_path / fold / "a.json.gz").write_bytes(gzip.compress(json.dumps({"user_data": users}).encode()))
    sites = holdings(population_of(f"femnist:{tmp_path}"))
    assert {name: list(map(len, h[1:])) for name, h in sites.items()} == {"f1": [11, 1, 2], "f2": [11, 1, 2]}
    assert sites["f1"].samples.inputs.values[0].ravel()[:2].tolist() == [204, 0]
    (tmp_path / "train/b.json").write_text("[1]")
    with pytest.raises(Refused, match=r"b\.json is not LEAF's JSON"):
        population_of(f"femnist:{tmp_path}")


def test_a_folder_of_pictures_with_a_site_table_trains_and_predicts(fed):
    random, rows = np.random.default_rng(0), []
    (fed.folder / "set/pictures").mkdir(parents=True)
    for number in range(80):
        pixels = random.integers(0, 120, (40 + number % 3, 50, 3), np.uint8)
        pixels[..., number % 2] += 100
        Image.fromarray(pixels).save(
            fed.folder / f"set/pictures/IMG_{number:03}.{'png' if number % 3 else 'jpg'}"
        )
        rows.append((f"IMG_{number:03}", ["red", "green"][number % 2], f"clinic {number // 40}"))
    pd.DataFrame(rows[::-1], columns=["image", "target", "center"]).to_csv(fed.folder / "set/labels.csv")
    (summary,) = bench(fed, "--data=images:set", "--rounds=12", "--batch-size=8", "--out=run")
    assert list(summary["per_client"]) == ["clinic 0", "clinic 1"]
    inputs = fedcore.load(fed.run).preparation.inputs
    assert inputs.shape == (3, 40, 40) and inputs.augment
    assert inputs.mean == pytest.approx([110 / 255, 110 / 255, 60 / 255], abs=0.02)
    result = predicted(fed, "run", "set/pictures")
    assert result.image[1] == "IMG_001.png"
    assert result.prediction.tolist() == ["red", "green"] * 40
    (fed.folder / "set/pictures/IMG_001.png").write_bytes(b"not a picture")
    assert "IMG_001.png cannot be read" in fed.command("bench", "--data=images:set").ends(2).log


def test_no_lesion_is_in_both_training_and_test():
    for holding in holdings(population_of(f"images:{real('skin_lesions')}")).values():
        lesions = holding.samples.table["lesion_id"].levels().codes
        assert len(holding.test) and not set(lesions[holding.train]) & set(lesions[holding.test])


@pytest.mark.parametrize(
    ("name", "nodes", "edges"),
    [("cora", 2708, 5278), ("citeseer", 3312, 4536)],  # as published
)
def test_citation_subgraphs_keep_most_edges(name, nodes, edges):
    population = population_of(f"citation:{real(name)}")
    whole = population.together()[0].inputs
    assert (len(whole.values), whole.edges.shape[1]) == (nodes, 2 * edges)
    assert 0.8 < sum(population.samples(share).inputs.edges.shape[1] for share in range(10)) / (2 * edges) < 1


@pytest.mark.parametrize("data", ["tu:tu/MUTAG.zip", "molecules:moleculenet/delaney-processed.csv.gz"])
def test_a_batch_of_graphs_is_what_torch_geometric_would_make(data):
    from torch_geometric.data import Batch, Data

    data_format, _, name = data.partition(":")
    population = population_of(f"{data_format}:{real(name)}", clients=2)
    preparation, *_ = agree(holdings(population), population.job)
    whole, model = population.together()[0], build_model("gin", preparation, 0).eval()
    chosen = np.array([17, 0, 5, 150])
    singles = [whole.inputs.take(chosen[place : place + 1]) for place in range(4)]
    batch = Batch.from_data_list([Data(torch.tensor(g.values), torch.tensor(g.edges)) for g in singles])
    ours = outputs_for(model, encode(whole, chosen, torch.zeros(4), preparation), preparation.outputs)
    torch.testing.assert_close(ours, model(batch.x, batch.edge_index, batch.batch))
    assert (len(whole), len(whole.inputs.values)) == {"tu": (188, 3371), "molecules": (1128, 14991)}[
        data_format
    ]


def test_a_molecule_that_cannot_be_read_keeps_its_row_in_the_predictions(fed):
    chains = [("C" * (1 + number % 8) + end, end == "O") for number in range(80) for end in "ON"]
    pd.DataFrame([*chains, ("C(((", True)], columns=["SMILES", "alcohol"]).to_csv(fed.folder / "m.csv")
    bench(
        fed,
        "--data=molecules:m.csv",
        "--target=alcohol",
        "--clients=2",
        "--partition=iid",
        "--rounds=25",
        "--out=run",
    )
    result = fedcore.load(fed.run).predict(pd.DataFrame({"smiles": ["OCCCCCCC", "nonsense", "NCCCCCCC"]}))
    assert result.prediction.tolist() == [True, None, False]


def test_synthetic_follows_its_definition():
    population = population_of("synthetic:alpha=1,beta=1", clients=100_000)
    sites = [population.samples(share) for share in range(300)]
    assert np.median(list(map(len, sites))) == pytest.approx(50 + np.exp(4), rel=0.25)
    variances = np.mean([site.inputs.values.var(axis=0) for site in sites], axis=0)
    np.testing.assert_allclose(variances, np.arange(1, 61) ** -1.2, rtol=0.06)
    assert np.var([site.inputs.values.mean(axis=0) for site in sites]) == pytest.approx(2, rel=0.15)


def test_split_folders_hold_every_row_once_and_can_be_served(fed):
    patients(300).to_csv(fed.folder / "all.csv", index=False, sep=";", decimal=",")
    fed.command("data", "split", "--data=all.csv", "--target=diagnosis", "--clients=3", "--out=parts").ends()
    parts = [pd.read_csv(fed.folder / f"parts/Client_0{number}/data.csv") for number in (1, 2, 3)]
    together = pd.concat(parts).sort_values("Patient ID", ignore_index=True)
    pd.testing.assert_frame_equal(together, patients(300).astype({"admitted": str}), check_dtype=False)
    server = fed.serve("parts/job.toml", "--rounds=1")
    for number in (1, 2, 3):
        fed.join(number, "--data", f"parts/Client_0{number}")
    server.ends()
    assert "is not empty" in fed.command("data", "split", "--out=parts").ends(2).log


@pytest.mark.parametrize("data", ["medmnist:medmnist", "tu:tu/MUTAG.zip", "citation:cora", "tcga:tcga_brca"])
def test_split_folders_give_back_the_sites_samples(fed, data):
    data_format, _, name = data.partition(":")
    fed.command("data", "split", f"--data={data_format}:{real(name)}", "--clients=3").ends()
    before = population_of(f"{data_format}:{real(name)}", clients=3)
    after = population_of(f"{data_format}:{fed.folder}/clients")
    assert after.names == ["Client_01", "Client_02", "Client_03"]
    for old, new in ((before.samples(share), after.samples(share)) for share in range(3)):
        assert old.roles == new.roles
        np.testing.assert_array_equal(strata(old), strata(new))
        np.testing.assert_equal(old.inputs and old.inputs.arrays, new.inputs and new.inputs.arrays)
    assert fingerprint([after.samples(0)]) != fingerprint([after.samples(1)])


@pytest.fixture
def mirror(tmp_path):
    (folder := tmp_path / "mirror").mkdir()
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_download_is_kept_only_with_the_right_checksum(tmp_path, mirror, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (folder, url), content, seen = mirror, b"x" * 200_000, []
    download = fetching.Download(f"{url}/set.csv", hashlib.sha256(content).hexdigest())
    fetch = partial(fetching.fetch, download, tmp_path / "out", None, lambda *progress: seen.append(progress))
    with pytest.raises(FedcoreError, match="not found"):
        fetch()
    (folder / "set.csv").write_bytes(content[:-1])
    with pytest.raises(FedcoreError, match="wrong checksum"):
        fetch()
    assert not list((tmp_path / "out").iterdir())
    (folder / "set.csv").write_bytes(content)
    assert fetch().read_bytes() == content
    assert seen[-1] == (200_000, 200_000)
    (tmp_path / "out/set.csv").write_text("mine")
    with pytest.raises(FedcoreError, match="is another file"):
        fetch()


def test_fetch_downloads_what_is_public_and_explains_the_rest(fed, mirror):
    folder, url = mirror
    for file in real("heart_disease").glob("*.data"):
        (folder / file.name).write_bytes(file.read_bytes())
    log = fed.command("data", "fetch", "heart", "--mirror", url, no_proxy="127.0.0.1").ends().log
    assert "--data heart:data/heart" in log
    assert len(population_of(f"heart:{fed.folder}/data/heart").names) == 4
    assert "register" in fed.command("data", "fetch", "cicids").ends(2).log
