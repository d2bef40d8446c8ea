"""Models for rows of numbers and for images."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import nn

from fedcore.errors import Refused
from fedcore.models.builders import MODELS, Shape

Width = Annotated[int, Field(ge=1, le=65_536)]
Depth = Annotated[int, Field(ge=1, le=32)]
SMALL_SIDE = 32
UNPADDED_SIDE = 24  # from here on an image can spare its margins, which makes the network three times as fast


@MODELS.register("linear")
def linear(features: int, outputs: int, shape: Shape, *, norm: bool = False) -> nn.Module:
    """Softmax, linear or Cox regression. `norm` adds BatchNorm."""
    front = [nn.Flatten()] * (len(shape) > 1) + [nn.BatchNorm1d(features)] * norm
    layer = nn.Linear(features, outputs)
    return nn.Sequential(*front, layer) if front else layer


@MODELS.register("mlp")
def mlp(
    features: int, outputs: int, shape: Shape, *, hidden: Width = 128, layers: Depth = 1, norm: bool = False
) -> nn.Module:
    """Hidden layers with ReLU."""
    stack: list[nn.Module] = [nn.Flatten()] if len(shape) > 1 else []
    for width in [features] + [hidden] * (layers - 1):
        stack += [nn.Linear(width, hidden), *[nn.BatchNorm1d(hidden)] * norm, nn.ReLU()]
    return nn.Sequential(*stack, nn.Linear(hidden, outputs))


@MODELS.register("cnn")
def cnn(features: int, outputs: int, shape: Shape, *, channels: Width = 16, norm: bool = False) -> nn.Module:
    """Two pooled 5x5 convolutions and a dense layer. Strided convolutions first halve large images."""
    layers: list[nn.Module] = []
    if len(shape) == 1:
        shape = (1, math.isqrt(features), math.isqrt(features))
        layers.append(nn.Unflatten(1, shape))
    depth, side, _ = shape
    if math.prod(shape) != features or side < 4:
        raise Refused("--model cnn needs square images of 4 pixels or more, and this data has none.")
    while side > SMALL_SIDE:
        layers += [nn.Conv2d(depth, channels, 3, stride=2, padding=1), nn.GroupNorm(1, channels), nn.ReLU()]
        depth, side = channels, (side + 1) // 2
    padding = 0 if side >= UNPADDED_SIDE else 2
    for width in (channels, 2 * channels):
        layers += [nn.Conv2d(depth, width, 5, padding=padding), nn.MaxPool2d(2)]
        layers += [*[nn.BatchNorm2d(width)] * norm, nn.ReLU()]
        depth, side = width, (side + 2 * padding - 4) // 2
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(depth * side * side, outputs))
    for weight in (p for p in model.parameters() if p.ndim == 4):  # channels last is far faster on a CPU
        weight.data = weight.data.clone(memory_format=torch.channels_last)
    return model
