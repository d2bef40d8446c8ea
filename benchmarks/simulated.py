"""The three simulation workloads: 100 clients of 200 training rows, batch 20, one epoch of SGD."""

from typing import NamedTuple

import numpy as np
from torch import nn

CLIENTS, ROWS, BATCH, LR = 100, 200, 20, 0.05
WARM_UP_ROUNDS = 3


def small_mlp():
    return nn.Sequential(nn.Linear(78, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 15))


def large_mlp():
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 62))


def cnn():
    return nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)),
        *(nn.Conv2d(1, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(512, 62)),
    )


class Workload(NamedTuple):
    build: object
    features: int
    classes: int
    per_round: int
    rounds: int


WORKLOADS = {
    "small_mlp": Workload(small_mlp, 78, 15, 100, 25),
    "large_mlp": Workload(large_mlp, 784, 62, 100, 14),
    "cnn": Workload(cnn, 784, 62, 20, 30),
}


def rows_of(workload, count):
    """Noisy copies of one pattern for each class, so that every side must show that it has learnt."""
    random = np.random.default_rng(0)
    labels = random.integers(workload.classes, size=count)
    patterns = random.normal(size=(workload.classes, workload.features))
    return ((patterns[labels] + random.normal(size=(count, workload.features))) / 2**0.5).astype("f"), labels
