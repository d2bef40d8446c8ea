"""A model of one's own: fedcore bench --model examples/own_model.py:norm_net"""

import math

from torch import nn


def norm_net(features, classes, channels=16):
    side = math.isqrt(features)
    return nn.Sequential(
        nn.Unflatten(1, (1, side, side)),
        nn.Conv2d(1, channels, kernel_size=3, padding=1),
        nn.BatchNorm2d(channels),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(channels * features, classes),
    )
