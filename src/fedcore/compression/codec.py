"""The codec slot. Only `encode` and `decode` are needed."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedcore.aggregation import Aggregator
from fedcore.compression.bits import Bytes, Reader, joined
from fedcore.errors import BadUpdate
from fedcore.layout import is_finite
from fedcore.pieces import Slot, Stateful
from fedcore.text import summarise

Values = NDArray[np.float32]
Random = np.random.Generator


class Codec(Stateful, ABC):
    feedback = False  # the site keeps what an encoding loses, and adds it to its next update
    both = False  # the server's steps are encoded too, and sites download those in place of the model
    is_sparse = False  # most entries of a decoded update are zero
    is_summed = False  # an update decodes to something else than weights, and `around` turns their sum back
    size_varies = False  # the length of an encoding follows the values
    most_skips = math.inf  # updates in a row that a task's threshold may hold back

    @property
    def may_skip(self) -> bool:
        return self.most_skips < math.inf

    @abstractmethod
    def encode(self, values: Values, random: Random) -> Bytes:
        """The values are finite, and only to be read. Raise OverflowError if one is too large."""

    @abstractmethod
    def decode(self, reader: Reader, size: int) -> Values:
        """Into new memory. The bytes may be anything: an error rejects that update alone."""

    def most_bytes(self, size: int) -> int:
        """A longer upload is not read."""
        return 5 * size + 1024

    def decoded_size(self, size: int) -> int:
        return size

    def downwards(self) -> "Codec":
        """The one for the server's steps."""
        return self

    def around(self, rule: Aggregator) -> Aggregator:
        """The aggregator to use in place of the job's. It may raise Refused."""
        return rule

    def terms(self) -> Mapping[str, Any]:
        """Fields of each training task."""
        return {}

    def moved(self, before: Tensor, after: Tensor) -> None:
        """Called with the server's weights at each step."""


CODECS: Slot[Codec] = Slot("codec", base=Codec)


class Exact(Codec):
    def encode(self, values: Values, random: Random) -> Bytes:
        return joined(values)

    def decode(self, reader: Reader, size: int) -> Values:
        return reader.last(np.float32, size).copy()


def encoded(codec: Codec, values: Tensor, random: Random) -> Bytes | None:
    """None if the values are not finite, or too large for the codec."""
    try:
        with np.errstate(over="ignore"):
            return codec.encode(values.numpy(), random) if is_finite(values) else None
    except OverflowError:
        return None


def decoded(codec: Codec, data: Bytes, size: int, dtype: torch.dtype) -> Tensor:
    try:
        with np.errstate(all="ignore"):
            values = torch.as_tensor(codec.decode(Reader(data), size)).to(dtype)
        if values.shape != (codec.decoded_size(size),):
            raise BadUpdate(f"it decodes to {list(values.shape)} values, and the model has {size}")
    except BadUpdate:
        raise
    except Exception as error:  # whatever a user's decoder trips over, one site must not end the run
        raise BadUpdate(f"decoding it raised {summarise(error)}") from None
    return values
