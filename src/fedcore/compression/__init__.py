"""Making updates and downloads smaller."""

from fedcore.compression import polyline as polyline
from fedcore.compression import rounding as rounding
from fedcore.compression import sketch as sketch
from fedcore.compression import skipping as skipping
from fedcore.compression import sparse as sparse
from fedcore.compression.bits import Bytes, Reader, joined
from fedcore.compression.codec import CODECS, Codec
from fedcore.compression.splits import SPLITS, Split

__all__ = ["CODECS", "SPLITS", "Bytes", "Codec", "Reader", "Split", "joined"]
