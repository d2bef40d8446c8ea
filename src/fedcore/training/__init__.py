"""The built-in training loop and evaluation, as they run at a site."""

from fedcore.training.local import LOCAL_RULES, LocalRule, Pull

__all__ = ["LOCAL_RULES", "LocalRule", "Pull"]
