"""Made-up patients, and the preparation of a federation without its sockets."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedcore.completion import make_job
from fedcore.data.population import SharedSet, hold
from fedcore.data.samples import Roles, Samples
from fedcore.preparing.columns import draft_from
from fedcore.preparing.findings import Inspector
from fedcore.preparing.levels import with_levels
from fedcore.preparing.scaling import with_sums
from fedcore.tables import Reading
from fedcore.tables.reading import from_frame


def real(name):
    if not (root := os.environ.get("FEDCORE_DATA")) or not Path(root, name).exists():
        pytest.skip("FEDCORE_DATA does not name the folder of real data")
    return Path(root, name).resolve()


def patients(count, seed=0):
    random = np.random.default_rng(seed)
    age, marker = random.integers(30, 90, count), random.lognormal(5, 1.5, count).round(2)
    smoker = random.choice(["never", "former", "current"], count)
    risk = (age - 60) / 8 + np.log(marker) - 5 + 2 * (smoker == "current") + random.normal(0, 0.3, count)
    return pd.DataFrame(
        {
            "Patient ID": [f"P{seed}-{number:05}" for number in range(count)],
            "age": age,
            "marker": marker,
            "weight": np.where(random.random(count) < 0.2, np.nan, random.normal(75, 12, count).round(1)),
            "smoker": smoker,
            "city": random.choice(["Zürich", "Malmö", "Besançon"], count),
            "admitted": pd.Timestamp("2021-01-01") + pd.to_timedelta(random.integers(0, 900, count), "D"),
            "story": [f"came in, said {random.integers(10**9)}" for _ in range(count)],
            "diagnosis": np.select([risk < -1, risk < 2.5], ["Healthy", "Bénin"], "Malignant"),
        }
    )


def holdings_of(frames, target="diagnosis", event=None):
    samples = {site: Samples(from_frame(f), roles=Roles(target, event)) for site, f in frames.items()}
    return {site: hold(own, 0, site) for site, own in samples.items()}


def agree(holdings, job=None, **settings):
    """The preparation, the remarks on it, and all that each site told the server."""
    job = job or make_job({"target": "diagnosis", **settings})
    sites = {site: Inspector(holding, job) for site, holding in holdings.items()}
    told, remarks = {site: [] for site in sites}, []

    def ask(question, draft):
        for site, inspector in sites.items():
            told[site].append(inspector.answer(question, draft))
        return {site: told[site][-1] for site in sorted(sites)}

    draft = draft_from(ask("outline", None), job, remarks)
    draft = with_levels(ask("levels", draft), draft, job, remarks)
    return with_sums(ask("sums", draft), draft, job, remarks), remarks, told


def population_of(data, **settings):
    settings = {"data": str(data), **settings}
    shared = SharedSet(make_job(settings), Reading())
    return shared.divide(shared.complete(settings, 10))
