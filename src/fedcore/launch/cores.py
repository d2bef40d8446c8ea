import os

import torch


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def share_cores(ways: int) -> None:
    """Give torch its part of the cores. More threads than that only get in each other's way."""
    torch.set_num_threads(min(torch.get_num_threads(), max(1, available_cores() // ways)))
