"""Mean and worst-decile site scores of the methods for sites that differ.

.venv/bin/python benchmarks/personal.py DATA_FOLDER [TABLE ...] [--seeds 2]
"""

import json
import multiprocessing
import os
import tempfile
from pathlib import Path

import numpy as np
import pandas
from harness import print_tables, simulated

METHODS = [
    *("local", "fedavg", None, "fednova", "scaffold", "feddf"),
    *("finetune", "fedbn", "fedrep", "ditto", "pfedme", "per-fedavg", "fedrod", "fedamp"),
    *("fedproto", "fedmd", "clustered", "clusterfl", "csafl"),
]
WITH_PUBLIC = ("feddf", "fedmd", "clusterfl")
OWN_MODELS = ("local", "fedamp", "fedproto", "fedmd", "clusterfl")
SKEWED = {"partition": "dirichlet:alpha=0.3"}


def femnist(folder, scratch):
    """The public images are scikit-learn's digits, enlarged."""
    from scipy.ndimage import zoom
    from sklearn.datasets import load_digits

    images = np.pad(zoom(load_digits().images / 16, (1, 2.5, 2.5), order=1), ((0, 0), (4, 4), (4, 4)))
    data = {"x": (1 - images.reshape(-1, 784)).round(2).tolist(), "y": [0] * len(images)}
    public = {"users": ["public"], "num_samples": [len(images)], "user_data": {"public": data}}
    (scratch / "digits.json").write_text(json.dumps(public))
    return {"data": f"femnist:{folder}/femnist", "rounds": 150, "public": scratch / "digits.json"}


def heart(folder, scratch):
    """The public rows are made up: each column is drawn evenly from a plausible range."""
    ranges = {"age": (30, 75), "sex": (0, 1), "cp": (1, 4), "trestbps": (100, 180), "chol": (120, 350)}
    ranges |= {"fbs": (0, 1), "restecg": (0, 2), "thalach": (80, 190), "exang": (0, 1), "oldpeak": (0, 3)}
    random = np.random.default_rng(0)
    rows = {name: random.integers(low, high + 1, 500) for name, (low, high) in ranges.items()}
    pandas.DataFrame(rows).to_csv(scratch / "patients.csv", index=False)
    return {"data": f"heart:{folder}/heart_disease", "public": scratch / "patients.csv"}


def skin(folder, scratch):
    """One lesion in twenty is taken from the sites, to be public."""
    pixels = pandas.read_csv(f"{folder}/skin_lesions/hmnist_8_8_RGB.csv.gz").drop(columns="label")
    about = pandas.read_csv(f"{folder}/skin_lesions/HAM10000_metadata.csv.gz")[["lesion_id", "dx", "dataset"]]
    is_public = about.lesion_id.astype("category").cat.codes % 20 == 0
    (scratch / "skin").mkdir(exist_ok=True)
    pandas.concat([about, pixels], axis=1)[~is_public].to_csv(scratch / "skin/lesions.csv", index=False)
    pixels[is_public].to_csv(scratch / "lesions.csv", index=False)
    return {"data": f"images:{scratch}/skin", "rounds": 20, "public": scratch / "lesions.csv"}


def scores(settings):
    summary = simulated(workers=1, baseline=False, **settings).summary
    return summary["site_mean"], summary["worst_decile"]


def settings_for(method, settings):
    settings = settings | {"method": method, "public": settings["public"] if method in WITH_PUBLIC else None}
    if method == "fedmd" and "partition" not in settings and "femnist" in settings["data"]:
        return settings | {"per_round": 10}  # with all 300 writers, a run takes twenty minutes
    if method in OWN_MODELS and "femnist" in settings["data"]:  # they need more turns than a cohort gives
        return settings | {"rounds": 20, "per_round": settings.get("clients", 300)}
    return settings


def table(columns, seeds):
    yield ["Method", *columns]
    with multiprocessing.get_context("spawn").Pool(os.cpu_count()) as pool:
        cells = [(method, settings) for method in METHODS for settings in columns.values()]
        counts = [seeds * (5 if "heart" in settings["data"] else 1) for _, settings in cells]
        runs = [
            settings_for(*c) | {"seed": seed} for c, n in zip(cells, counts, strict=True) for seed in range(n)
        ]
        found = pool.imap(scores, runs)
        means = (np.mean([next(found) for _ in range(count)], axis=0) for count in counts)
        for method in METHODS:
            yield [
                f"`{method}`" if method else "defaults",
                *("{:.3f} / {:.3f}".format(*next(means)) for _ in columns),
            ]


def natural(folder, seeds):
    with tempfile.TemporaryDirectory() as scratch:
        sets = {"FEMNIST": femnist, "Heart": heart, "Skin": skin}
        yield from table({name: make(folder, Path(scratch)) for name, make in sets.items()}, seeds)


def skewed(folder, seeds):
    with tempfile.TemporaryDirectory() as scratch:
        columns = {
            "FEMNIST": femnist(folder, Path(scratch)) | SKEWED | {"clients": 100, "rounds": 60},
            "Heart": heart(folder, Path(scratch)) | SKEWED | {"clients": 4},
            "Skin": skin(folder, Path(scratch)) | SKEWED | {"clients": 10},
        }
        yield from table(columns, seeds)


if __name__ == "__main__":
    print_tables(__doc__, [natural, skewed], seeds=2)
