"""What the parser and the encoder agree on.

The stream is plain msgpack. Every frame starts with five bytes that give its length: a `uint32` before
a record, and the header of a `bin32` for a slice of a tensor. We handle those five bytes ourselves, so
that a tensor's bytes never pass through msgpack and are never copied.
"""

import math
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

PREFIX = struct.Struct(">BI")
RECORD_TAG = 0xCE
SLICE_TAG = 0xC6

SLICE_BYTES = 2**20
MAX_RECORD_BYTES = 4 * 2**20
MAX_RECORD_DEPTH = 6
MAX_RECORD_CONTAINERS = 100_000
MAX_LIST_LENGTH = 40_000
MAX_MAP_LENGTH = 256
MAX_TENSORS = 256
MAX_DIMENSIONS = 16

ITEM_BYTES = {
    "float64": 8,
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "int64": 8,
    "int32": 4,
    "int16": 2,
    "int8": 1,
    "uint8": 1,
    "bool": 1,
}


class TensorSpec(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


class UpTo(TensorSpec):
    """What is expected of a flat tensor that may also be shorter."""

    def __str__(self) -> str:
        return f"{self.dtype} of up to {self.shape[0]}"


Specs = Mapping[str, TensorSpec]


class Record(NamedTuple):
    """A message's fields, and the tensors whose bytes follow it in this order."""

    fields: dict[str, Any]
    specs: Specs


def total_bytes(specs: Specs) -> int:
    return sum(spec.nbytes for spec in specs.values())


def slices(data: memoryview) -> Iterator[memoryview]:
    return (data[start : start + SLICE_BYTES] for start in range(0, len(data), SLICE_BYTES))


def mismatch(expected: Specs, found: Specs) -> str | None:
    """The first way in which `found` differs from `expected`, in words. Order does not matter."""
    if missing := expected.keys() - found.keys():
        return f"'{min(missing)}' is missing"
    if extra := found.keys() - expected.keys():
        return f"'{min(extra)}' is not part of the federation's model"
    for name, spec in expected.items():
        dtype, shape = found[name]
        is_shorter = isinstance(spec, UpTo) and dtype == spec.dtype and len(shape) == 1 and shape < spec.shape
        if found[name] != spec and not is_shorter:
            return f"'{name}' is {found[name]} where the federation's is {spec}"
    return None
