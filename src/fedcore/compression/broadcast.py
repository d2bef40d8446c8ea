"""Downloads as encoded steps. The server's published model moves by exactly what sites will decode.

What an encoding loses stays in the difference from the server's own weights, and so goes into the next step.
"""

from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from fedcore.compression.bits import Bytes, Reader, joined
from fedcore.compression.codec import decoded, encoded
from fedcore.compression.transfer import Transfer
from fedcore.errors import BadUpdate
from fedcore.layout import Layout, Tensors, allocate, bytes_of
from fedcore.randomness import generator

MOST_STEPS = 256  # replaying more would take longer than it saves
DIGEST_BYTES, LENGTH_BYTES = 8, 8


class Trail(NamedTuple):
    """The steps that led to a version, as far back as they are smaller than the model; and its digest."""

    steps: tuple[Bytes, ...] = ()
    digest: bytes = b""

    def since(self, behind: int) -> Tensor | None:
        if not self.digest or behind > len(self.steps):
            return None
        steps = self.steps[len(self.steps) - behind :]
        parts = (part for step in steps for part in (np.uint64(len(step)), step))
        return torch.from_numpy(joined(np.frombuffer(self.digest, np.uint8), *parts))


def publish(
    transfer: Transfer, before: Tensors, trail: Trail, weights: Tensor, version: int
) -> tuple[Tensors, Trail]:
    """The trainable segments of the next version, which approach `weights`."""
    layout = transfer.layout
    owed = torch.sub(
        weights, layout.widen_role(before, "trainable"), out=allocate(torch.float32, len(weights))
    )
    step = encoded(transfer.codec.downwards(), owed, generator(transfer.job.seed, "step", version))
    if step is None:
        raise BadUpdate("the aggregate was too large to encode")
    steps, after = (*trail.steps[1 - MOST_STEPS :], step), _stepped(transfer, before, step)
    sizes = DIGEST_BYTES + np.cumsum([LENGTH_BYTES + len(step) for step in reversed(steps)])
    return after, Trail(steps[int((sizes > layout.trainable_bytes).sum()) :], _digest(layout, after))


class Replay:
    """In a simulation all sites share one, and a version is worked out only by the first to get it."""

    def __init__(self, transfer: Transfer) -> None:
        self._transfer = transfer
        self._last: tuple[bytes, Tensors] = b"", {}

    def caught_up(self, held: Tensors, behind: int, packed: Tensor) -> Tensors:
        """The server sends the steps since the version that it last heard of. The site may be past that."""
        reader, steps = Reader(packed.numpy()), list[Bytes]()
        digest = reader.take(np.uint8, DIGEST_BYTES).tobytes()
        while len(reader.left) and len(steps) < MOST_STEPS:
            steps.append(reader.take(np.uint8, int(reader.take(np.uint64, 1)[0])))
        reader.end()
        if digest != self._last[0]:
            for step in steps[max(0, len(steps) - behind) :]:
                held = _stepped(self._transfer, held, step)
            if _digest(self._transfer.layout, held) != digest:
                raise BadUpdate("its steps do not lead to the server's model")
            self._last = digest, held
        return self._last[1]


def _stepped(transfer: Transfer, before: Tensors, step: Bytes) -> Tensors:
    layout, start = transfer.layout, transfer.layout.widen_role(before, "trainable")
    delta = decoded(transfer.codec.downwards(), step, len(start), start.dtype)
    return layout.narrow_role(delta.add_(start), "trainable")


def _digest(layout: Layout, segments: Tensors) -> bytes:
    return xxhash.xxh3_64_digest(bytes_of(layout.widen_role(segments, "trainable")))
