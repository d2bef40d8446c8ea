from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from fedcore.compression.bits import Array, Bytes, Reader
from fedcore.compression.codec import CODECS, Codec, Random, Values
from fedcore.errors import BadUpdate

MOST_GROUPS = 6  # of five bits, for one difference
LARGEST = 2 ** (5 * MOST_GROUPS - 2)
MORE, FIRST_CHARACTER = 0x20, 63
AT_ONCE = 2**16  # values: few enough to stay in the processor's cache


@CODECS.register("polyline")
@dataclass(kw_only=True)
class Polyline(Codec):
    """Rounded differences as text, as in FedAT (Chai et al. 2021). For comparing; int8 is smaller."""

    size_varies = True

    precision: Annotated[int, Field(ge=0, le=7)] = 4  # decimals
    feedback: bool = False
    both: bool = False

    def most_bytes(self, size: int) -> int:
        return MOST_GROUPS * size

    def encode(self, values: Values, random: Random) -> Bytes:
        parts, before = [], np.int32(0)
        for start in range(0, len(values), AT_ONCE):
            scaled = np.rint(values[start : start + AT_ONCE] * np.float64(10**self.precision))
            if max(scaled.max(), -scaled.min()) >= LARGEST:
                raise OverflowError
            steps: Array = np.diff(scaled.astype(np.int32), prepend=before)
            before = np.int32(scaled[-1])
            parts.append(_characters((steps << 1) ^ (steps >> 31)))
        return np.concatenate(parts)

    def decode(self, reader: Reader, size: int) -> Values:
        groups = reader.take(np.uint8, len(reader.left)) - np.uint8(FIRST_CHARACTER)
        if np.count_nonzero(groups < MORE) != size or groups[-1] >= MORE or groups.max() >= 2 * MORE:
            raise BadUpdate("its polyline does not have a number for each weight")
        values, done, before = np.empty(size, np.float32), 0, 0
        while len(groups):
            numbers, used = _numbers(groups[:AT_ONCE])
            sums = np.cumsum((numbers >> 1) ^ -(numbers & 1), dtype=np.int64) + before
            values[done : done + len(sums)] = sums / 10**self.precision
            groups, done, before = groups[used:], done + len(sums), sums[-1]
        return values


def _characters(numbers: Array) -> Bytes:
    shape = len(numbers), max(1, -(-int(numbers.max()).bit_length() // 5))
    groups, is_needed = np.empty(shape, np.uint8), np.ones(shape, bool)
    for place in range(shape[1]):
        groups[:, place] = (numbers & 31) + (numbers >= 32) * np.int32(MORE) + FIRST_CHARACTER
        numbers = numbers >> 5
        is_needed[:, place + 1 : place + 2] = (numbers > 0)[:, None]
    return groups.ravel().compress(is_needed.ravel())


def _numbers(groups: Bytes) -> tuple[Array, int]:
    """Those that end among these groups, and how many groups they take."""
    ends = np.flatnonzero(groups < MORE)
    lengths = np.diff(ends, prepend=-1)
    if not len(ends) or lengths.max() > MOST_GROUPS:
        raise BadUpdate("its polyline has a number that is too long")
    numbers = groups[ends].astype(np.int32)
    for back in range(1, lengths.max()):
        longer = np.flatnonzero(lengths > back)
        numbers[longer] = numbers[longer] << 5 | groups[ends[longer] - back] & 31
    return numbers, int(ends[-1]) + 1
