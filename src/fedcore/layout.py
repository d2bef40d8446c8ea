"""A model as a few flat tensors and a layout that says what is where.

Entries that share a role and a dtype are packed, in order of name, into one *segment*. Segments are what
travels. The server widens them into `Weights`, which is what its arithmetic sees.
"""

import hashlib
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from fedcore.errors import FedcoreError
from fedcore.messages import Entry, Role
from fedcore.wire.frames import ITEM_BYTES, Specs, TensorSpec, UpTo, mismatch, total_bytes

Tensors = Mapping[str, Tensor]

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in ITEM_BYTES}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
MOVING: tuple[Role, ...] = ("trainable", "statistic", "counter")
MAX_MODEL_BYTES = 256 * 2**30
PACKED = "packed"  # encoded bytes, in place of the trainable segments
BESIDE = "+"  # starts the name of an entry that travels with a model but is no part of it
FIXED: tuple[Role, ...] = ("frozen", "private")  # the server has only their initial values


class Weights(NamedTuple):
    """The parts of a model that change: float32 (float64 if any entry is), and int64 for counters."""

    trainable: Tensor
    statistics: Tensor
    counters: Tensor


class Place(NamedTuple):
    segment: str
    start: int
    stop: int


class Layout:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self.entries = tuple(sorted(entries, key=lambda entry: entry.name))
        self.by_name = {entry.name: entry for entry in self.entries}
        self._check()
        self.places: dict[str, Place] = {}
        self._segments: dict[Role, dict[str, TensorSpec]] = {role: {} for role in (*MOVING, "frozen")}
        for entry in self.entries:
            if entry.role != "alias":
                role = "frozen" if entry.role in FIXED else entry.role
                segments, segment = self._segments[role], f"{role}.{entry.dtype}"
                start = segments[segment].shape[0] if segment in segments else 0
                stop = start + math.prod(entry.shape)
                self.places[entry.name] = Place(segment, start, stop)
                segments[segment] = TensorSpec(entry.dtype, (stop,))
        self.moving: Specs = {name: spec for role in MOVING for name, spec in self._segments[role].items()}
        self.frozen: Specs = self._segments["frozen"]
        self.buffers: Specs = {**self._segments["statistic"], **self._segments["counter"]}
        self.trainable_size = sum(spec.shape[0] for spec in self._segments["trainable"].values())
        self.trainable_bytes = total_bytes(self._segments["trainable"])
        self.whole: Specs = {**self.moving, **self.frozen}
        self.variances = [
            e.name for e in self.entries if e.role == "statistic" and e.name.endswith("running_var")
        ]
        self._wide_and_empty = {role: torch.empty(0, dtype=self.wide_dtype(role)) for role in MOVING}
        if total_bytes(self.whole) > MAX_MODEL_BYTES:
            raise FedcoreError(f"the model is larger than the limit of {MAX_MODEL_BYTES >> 30} GiB")

    def wide_dtype(self, role: Role) -> torch.dtype:
        if role == "counter":
            return torch.int64
        return torch.float64 if f"{role}.float64" in self._segments[role] else torch.float32

    def _check(self) -> None:
        if len(self.by_name) < len(self.entries):
            raise FedcoreError("the model lists one name twice")
        if not any(entry.role == "trainable" and math.prod(entry.shape) for entry in self.entries):
            raise FedcoreError("the model has nothing to train: no parameter requires a gradient")
        for entry in self.entries:
            if entry.dtype not in DTYPES:
                raise FedcoreError(f"'{entry.name}' is {entry.dtype}; use one of {', '.join(DTYPES)}")
            if entry.role in MOVING and DTYPES[entry.dtype].is_floating_point == (entry.role == "counter"):
                raise FedcoreError(f"'{entry.name}' is {entry.dtype}, which no {entry.role} entry can be")
            if entry.role == "alias":
                owner = self.by_name.get(entry.owner or "")
                if owner is None or owner.role == "alias":
                    raise FedcoreError(f"'{entry.name}' is tied to an entry that the model does not have")

    def difference(self, entries: Iterable[Entry]) -> str | None:
        """The first way in which another model's entries differ from these, in words."""
        theirs = {entry.name: entry for entry in entries}
        if theirs == self.by_name:
            return None
        if problem := mismatch(_entry_specs(self.by_name), _entry_specs(theirs)):
            return problem
        name = next(name for name, entry in self.by_name.items() if theirs[name] != entry)
        return f"'{name}' is {_role(theirs[name])} where the federation's is {_role(self.by_name[name])}"

    def packed(self, most_bytes: int) -> Specs:
        return {PACKED: UpTo("uint8", (most_bytes,)), **self.buffers}

    def with_buffers(self, tensors: Tensors, segments: Tensors) -> dict[str, Tensor]:
        return {**tensors, **{name: segments[name] for name in self.buffers}}

    def span(self, name: str) -> slice:
        """Where an entry is in its part of `Weights`."""
        (segment, start, stop), segments = self.places[name], self._segments[self.by_name[name].role]
        before = sum([spec.shape[0] for spec in segments.values()][: list(segments).index(segment)])
        return slice(before + start, before + stop)

    def view(self, segments: Tensors, name: str) -> Tensor:
        segment, start, stop = self.places[name]
        return segments[segment][start:stop].view(self.by_name[name].shape)

    def views(self, segments: Tensors) -> dict[str, Tensor]:
        """A view of every entry in these segments."""
        return {
            name: self.view(segments, name)
            for name, place in self.places.items()
            if place.segment in segments
        }

    def unpack(self, segments: Tensors) -> dict[str, Tensor]:
        """The state dict, less what stays at sites. Aliases are copies: safetensors refuses shared memory."""
        return {
            entry.name: self.view(segments, entry.owner).clone()
            if entry.owner
            else self.view(segments, entry.name)
            for entry in self.entries
            if self.by_name[entry.owner or entry.name].role != "private" and not entry.name.startswith(BESIDE)
        }

    def widen(self, segments: Tensors) -> Weights:
        """Segments as the server computes with them. A lone float32 segment is not copied."""
        return Weights(*[self.widen_role(segments, role) for role in MOVING])

    def widen_role(self, segments: Tensors, role: Role) -> Tensor:
        names, empty = self._segments[role], self._wide_and_empty[role]
        if not names:
            return empty
        parts = [segments[name].to(empty.dtype) for name in names]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def narrow(self, weights: Weights) -> dict[str, Tensor]:
        """The inverse of `widen`: segments in the model's own dtypes."""
        segments: dict[str, Tensor] = {}
        for role, flat in zip(MOVING, weights, strict=True):
            segments |= self.narrow_role(flat, role)
        return segments

    def narrow_role(self, flat: Tensor, role: Role) -> dict[str, Tensor]:
        segments, start = {}, 0
        for name, (dtype, (size,)) in self._segments[role].items():
            segments[name] = flat[start : start + size].to(DTYPES[dtype])
            start += size
        return segments

    def change(self, trained: Tensors, start: Tensors) -> Tensor:
        """Of the trainable entries."""
        after, before = self.widen_role(trained, "trainable"), self.widen_role(start, "trainable")
        return torch.sub(after, before, out=allocate(after.dtype, len(after)))

    def changed_by(self, delta: Tensor, start: Tensors, buffers: Tensors) -> dict[str, Tensor]:
        """The inverse of `change`, with the other entries from `buffers`."""
        return self.narrow(
            self.widen(buffers)._replace(trainable=self.widen_role(start, "trainable") + delta)
        )

    def frozen_digest(self, state: Tensors) -> str:
        """A fingerprint by which two machines learn that frozen weights need not travel."""
        digest = xxhash.xxh3_128()
        for entry in self.entries:
            if entry.role in FIXED:
                digest.update(bytes_of(state[entry.name]))
        return digest.hexdigest()


def _entry_specs(entries: Mapping[str, Entry]) -> Specs:
    return {name: TensorSpec(entry.dtype, entry.shape) for name, entry in entries.items()}


def _role(entry: Entry) -> str:
    return f"tied to '{entry.owner}'" if entry.role == "alias" else entry.role


def allocate(dtype: torch.dtype, *shape: int) -> Tensor:
    """Uninitialised memory. NumPy asks for huge pages, which makes the first write six times faster."""
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    flat = torch.frombuffer(np.empty(math.prod(shape) * dtype.itemsize, np.uint8), dtype=dtype)
    return flat if len(shape) == 1 else flat.view(shape)


def allocate_all(specs: Specs) -> dict[str, Tensor]:
    return {name: allocate(DTYPES[spec.dtype], *spec.shape) for name, spec in specs.items()}


def specs_of(tensors: Tensors) -> Specs:
    return {name: TensorSpec(DTYPE_NAMES[t.dtype], tuple(t.shape)) for name, t in tensors.items()}


def bytes_of(tensor: Tensor) -> memoryview:
    """A tensor's bytes in row-major order: its own memory, if it is contiguous and on the CPU."""
    if tensor.dtype == torch.bfloat16:  # which NumPy lacks
        tensor = tensor.view(torch.int16)
    return tensor.numpy(force=True).ravel().view(np.uint8).data


def is_finite(tensor: Tensor) -> bool:
    if tensor.numel() == 0 or not tensor.is_floating_point():
        return True
    # A sum carries any NaN or infinity, and needs no second tensor. It may also just overflow.
    return math.isfinite(tensor.sum().item()) or bool(tensor.isfinite().all())


def sha256(state: Tensors) -> str:
    """The hash of the tensors' bytes, in order of name."""
    digest = hashlib.sha256()
    for name in sorted(state):
        digest.update(bytes_of(state[name]))
    return digest.hexdigest()
