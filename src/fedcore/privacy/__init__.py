"""Differential privacy: what is promised, its noise and its accounting."""

from fedcore.privacy.promises import PROMISES, Central, Local, Promise, Record, promise_of

__all__ = ["PROMISES", "Central", "Local", "Promise", "Record", "promise_of"]
