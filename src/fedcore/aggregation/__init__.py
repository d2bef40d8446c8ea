"""Combining updates, and moving the model by the result."""

from fedcore.aggregation import attention as attention
from fedcore.aggregation import auto as auto
from fedcore.aggregation import cached as cached
from fedcore.aggregation import clusters as clusters
from fedcore.aggregation import fair as fair
from fedcore.aggregation import taylor as taylor
from fedcore.aggregation import vote as vote
from fedcore.aggregation import weighting as weighting
from fedcore.aggregation.base import Aggregate, Aggregator, Overview, Standing, Update, Wrapping
from fedcore.aggregation.centres import geometric_median
from fedcore.aggregation.coordinatewise import median, trimmed_mean
from fedcore.aggregation.fronts import FRONTS, Front, build_aggregator
from fedcore.aggregation.iflf import Iflf
from fedcore.aggregation.krum import bulyan, krum, multi_krum
from fedcore.aggregation.mean import FedAvg
from fedcore.aggregation.modulation import MODULATIONS, Modulation
from fedcore.aggregation.rule import AGGREGATORS, needs
from fedcore.aggregation.server_step import SERVER_STEPS, ServerStep
from fedcore.aggregation.staleness import STALENESS

__all__ = [
    "AGGREGATORS",
    "FRONTS",
    "MODULATIONS",
    "SERVER_STEPS",
    "STALENESS",
    "Aggregate",
    "Aggregator",
    "FedAvg",
    "Front",
    "Iflf",
    "Modulation",
    "Overview",
    "ServerStep",
    "Standing",
    "Update",
    "Wrapping",
    "build_aggregator",
    "bulyan",
    "geometric_median",
    "krum",
    "median",
    "multi_krum",
    "needs",
    "trimmed_mean",
]
