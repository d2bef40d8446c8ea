"""A job's codec and split, fitted to its model. The server and each site hold one."""

import zlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedcore.compression.bits import Reader, joined
from fedcore.compression.codec import CODECS, Codec, Exact, Random, decoded, encoded
from fedcore.compression.sparse import Thinned
from fedcore.compression.splits import SPLITS, Split
from fedcore.errors import BadUpdate, Diverged
from fedcore.job import Job
from fedcore.layout import PACKED, Layout, Tensors, allocate_all, bytes_of, is_finite
from fedcore.messages import Task
from fedcore.preparation import Preparation
from fedcore.randomness import generator
from fedcore.wire.frames import Specs, UpTo, total_bytes


class Sent(NamedTuple):
    delta: Tensor
    entries: Tensor | None = None  # a mask of those that travelled, if not all
    counts: Tensor | None = None  # the site's rows of each class


def pieces_of(job: Job) -> tuple[Codec, Split]:
    codec = CODECS.build(job.codec) if job.codec else Exact()
    return codec, SPLITS.build(job.split) if job.split else Split()


def classes_in(preparation: Preparation | None) -> int:
    return len(preparation.target.classes) if preparation else 0


class Transfer:
    def __init__(self, job: Job, codec: Codec, split: Split, layout: Layout, classes: int) -> None:
        """Raises Refused if they do not fit the model."""
        self.codec, self.split, self.layout, self.job = codec, split, layout, job
        self.is_plain = not (job.codec or job.split)
        self.shortens_downloads = codec.both or bool(job.split and not split.by_class)
        self._counted = classes if split.by_class else 0
        split.prepare(layout, classes)
        codec.decoded_size(layout.trainable_size)

    def packs(self, task: Task) -> bool:
        """Otherwise the site sends its trained weights as they are."""
        return not self.is_plain or task.kept < 1

    def _codec_for(self, task: Task) -> Codec:
        return Thinned(share=task.kept) if self.is_plain else self.codec

    def specs(self, task: Task) -> Specs:
        if not self.packs(task):
            return self.layout.moving
        most = self._codec_for(task).most_bytes(self.layout.trainable_size)
        return self.layout.packed(most + 4 * self._counted)

    def pack(self, task: Task, delta: Tensor, counts: Tensor | None, random: Random) -> Tensor:
        """No bytes stand for training that has diverged, which an encoding would hide."""
        entries = self.split.entries(task.round, counts)
        values = (delta if entries is None else delta[entries]).float()
        if (data := encoded(self._codec_for(task), values, random)) is None:
            return torch.empty(0, dtype=torch.uint8)
        return torch.from_numpy(data if counts is None else joined(counts.numpy().astype(np.uint32), data))

    def unpack(self, task: Task, packed: Tensor) -> Sent:
        if not len(packed):
            raise Diverged("it is not finite, or too large to encode; lower the learning rate")
        reader, counts, size = Reader(packed.numpy()), None, self.layout.trainable_size
        if self._counted:
            counts = torch.from_numpy(reader.take(np.uint32, self._counted).astype(np.int64))
        entries, codec = self.split.entries(task.round, counts), self._codec_for(task)
        sent = size if entries is None else int(entries.sum())
        values = decoded(codec, reader.left, sent, self.layout.wide_dtype("trainable"))
        delta = values if entries is None else values.new_zeros(size).masked_scatter_(entries, values)
        return Sent(delta, entries, counts)

    def summable(self, delta: Tensor) -> Tensor:
        """What stands for an update in a secure sum."""
        if not (self.codec.is_summed and is_finite(delta)):
            return delta
        data = self.codec.encode(delta.float().numpy(), generator(self.job.seed, "sum"))
        return decoded(self.codec, data, len(delta), delta.dtype)

    def sums_specs(self, specs: Specs) -> Specs:
        """Test sums are mostly zeros, and would outweigh a site's compressed updates if not deflated."""
        return specs if self.is_plain else {PACKED: UpTo("uint8", (2 * total_bytes(specs) + 64,))}

    def pack_sums(self, sums: Tensors) -> Tensors:
        if self.is_plain:
            return sums
        data = zlib.compress(b"".join(bytes_of(sums[name]) for name in sorted(sums)))
        return {PACKED: torch.frombuffer(bytearray(data), dtype=torch.uint8)}

    def unpack_sums(self, tensors: Tensors, specs: Specs) -> Tensors:
        if self.is_plain:
            return tensors
        try:
            data = zlib.decompressobj().decompress(bytes_of(tensors[PACKED]), total_bytes(specs) + 1)
        except zlib.error:
            raise BadUpdate("its sums cannot be inflated") from None
        reader, sums = Reader(np.frombuffer(data, np.uint8)), allocate_all(specs)
        for name in sorted(specs):
            bytes_of(sums[name])[:] = reader.take(np.uint8, specs[name].nbytes).data
        reader.end()
        return sums
