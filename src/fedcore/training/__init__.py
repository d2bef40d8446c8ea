"""The built-in training loop and evaluation, and the local rules."""

from fedcore.training.lesson import Lesson
from fedcore.training.local import LOCAL_RULES, Exchange, LocalRule
from fedcore.training.loop import Pull
from fedcore.training.rules import distillation, drift, meta, private, prototypes, second  # noqa: F401

__all__ = ["LOCAL_RULES", "Exchange", "Lesson", "LocalRule", "Pull"]
