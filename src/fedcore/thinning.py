"""Sending only an update's largest entries: a bit for each entry, and the values of those that are set."""

import math

import numpy as np
import torch

from fedcore.errors import BadUpdate
from fedcore.layout import Layout, Tensors
from fedcore.wire.frames import Specs, TensorSpec

TRAINABLE = "trainable."


def _sizes(layout: Layout, kept: float) -> tuple[int, int]:
    size = sum(spec.shape[0] for name, spec in layout.moving.items() if name.startswith(TRAINABLE))
    return size, math.ceil(kept * size)


def thinned_specs(layout: Layout, kept: float) -> Specs:
    if kept == 1:
        return layout.moving
    size, count = _sizes(layout, kept)
    buffers = {name: spec for name, spec in layout.moving.items() if not name.startswith(TRAINABLE)}
    return {
        "mask": TensorSpec("uint8", (math.ceil(size / 8),)),
        "values": TensorSpec("float32", (count,)),
        **buffers,
    }


def thinned(layout: Layout, kept: float, trained: Tensors, start: Tensors) -> Tensors:
    delta, (size, count) = layout.change(trained, start), _sizes(layout, kept)
    mask = np.zeros(size, bool)
    mask[np.argpartition(delta.abs().numpy(), -count)[-count:]] = True
    buffers = {name: tensor for name, tensor in trained.items() if not name.startswith(TRAINABLE)}
    return {"mask": torch.from_numpy(np.packbits(mask)), "values": delta[mask].float(), **buffers}


def restored(layout: Layout, sent: Tensors, start: Tensors) -> Tensors:
    """The site's weights, but for the changes that it dropped."""
    delta = torch.zeros_like(layout.widen_role(start, "trainable"))
    mask = np.unpackbits(sent["mask"].numpy(), count=len(delta)).astype(bool)
    if mask.sum() != len(sent["values"]):
        raise BadUpdate("its mask does not fit its values")
    delta[mask] = sent["values"].to(delta.dtype)
    return layout.changed_by(delta, start, {**start, **sent})
