"""Combining updates, and moving the model by the result."""

from fedcore.aggregation.base import Aggregate, Aggregator, Update
from fedcore.aggregation.coordinatewise import median, trimmed_mean
from fedcore.aggregation.iflf import Iflf
from fedcore.aggregation.krum import krum, multi_krum
from fedcore.aggregation.mean import FedAvg
from fedcore.aggregation.modulation import MODULATIONS, Modulation
from fedcore.aggregation.rule import AGGREGATORS, needs
from fedcore.aggregation.server_step import SERVER_STEPS, ServerStep
from fedcore.aggregation.staleness import STALENESS

__all__ = [
    "AGGREGATORS",
    "MODULATIONS",
    "SERVER_STEPS",
    "STALENESS",
    "Aggregate",
    "Aggregator",
    "FedAvg",
    "Iflf",
    "Modulation",
    "ServerStep",
    "Update",
    "krum",
    "median",
    "multi_krum",
    "needs",
    "trimmed_mean",
]
