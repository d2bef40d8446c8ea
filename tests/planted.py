"""Digits, changed in ways that the tests know."""

from pathlib import Path

import numpy as np
import pandas
from sklearn.datasets import load_digits


def public_digits(folder=Path()):
    """Shifted by a pixel, so that they are nobody's rows."""
    pixels = np.roll(load_digits().images[:200], 1, axis=2).reshape(-1, 64)
    pandas.DataFrame(pixels).add_prefix("p").to_csv(path := folder / "public.csv", index=False)
    return str(path)


def planted(kind, sites=8, groups=2):
    """Site n is in group (n - 1) % groups. All but the first have turned images, or two labels swapped."""
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels, site = digits.images[order], digits.target[order], np.arange(len(order)) % sites
    for group in range(1, groups):
        own, pair = site % groups == group, (2 * group - 2, 2 * group - 1)
        if kind == "turned":
            images[own] = np.rot90(images[own], 4 * group // groups, (1, 2))
        if kind == "swapped":
            labels = np.where(own & np.isin(labels, pair), sum(pair) - labels, labels)
    table = pandas.DataFrame(images.reshape(-1, 64)).add_prefix("p").assign(label=labels, site=site + 1)
    table.to_csv("planted.csv", index=False)
    return {"data": "planted.csv", "target": "label", "site_column": "site"}
