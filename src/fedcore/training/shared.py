"""A job's model and local rule, and the binding of what travels. Both ends make it in the same way."""

from typing import NamedTuple

import torch
from torch import nn

from fedcore.job import Job
from fedcore.models import Binding, build_model
from fedcore.preparation import Preparation
from fedcore.training.local import LocalRule


class Bound(NamedTuple):
    model: nn.Module
    binding: Binding


def bind(
    rule: LocalRule, job: Job, preparation: Preparation, place: int = 0, device: torch.device | str = "cpu"
) -> Bound:
    model = build_model(job.models[place], preparation, job.seed).to(device)
    rule.job, rule.preparation = job, preparation
    return Bound(model, Binding(*rule.exchange(model, place)))
