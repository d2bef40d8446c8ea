"""Data sets: from files to samples, their division among sites, and their encoding as tensors."""

from fedcore.data import formats as formats
from fedcore.data.dataset import DATASETS, Dataset
from fedcore.data.partitions import PARTITIONS
from fedcore.data.rows import Rows
from fedcore.data.samples import Holding, Samples

__all__ = ["DATASETS", "PARTITIONS", "Dataset", "Holding", "Rows", "Samples"]
