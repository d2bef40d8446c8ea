"""Every random choice derives from the job's seed and its purpose, so no generator state is ever saved."""

import hashlib
import threading

import numpy as np

# torch has one generator for the process, so whatever seeds it and draws from it takes turns.
TORCH_GENERATOR = threading.RLock()


def derive_seed(seed: int, *purpose: str | int) -> int:
    digest = hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def generator(seed: int, *purpose: str | int) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, *purpose))
