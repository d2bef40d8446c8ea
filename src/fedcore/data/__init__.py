"""Data sets, and their division among sites and into training, validation and test rows."""

from fedcore.data.datasets import DATASETS, Dataset, Rows, Schema
from fedcore.data.partitions import PARTITIONS
from fedcore.data.splits import Splits, site_splits

__all__ = ["DATASETS", "PARTITIONS", "Dataset", "Rows", "Schema", "Splits", "site_splits"]
