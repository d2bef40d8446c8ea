"""Random numbers that nobody can predict without the key: AES in counter mode."""

import hashlib
import os

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray
from torch import Tensor

KEY_BYTES = 32
CHUNK_BYTES = 2**17  # stays in the cache
_ZEROS = memoryview(bytes(CHUNK_BYTES))


class Keystream:
    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()

    @classmethod
    def of(cls, seed: int | None, *purpose: str | int) -> "Keystream":
        """Only a simulation has a seed. Everywhere else the key is the operating system's."""
        if seed is None:
            return cls(os.urandom(KEY_BYTES))
        return cls(hashlib.sha256(repr((seed, *purpose)).encode()).digest())

    def fill(self, into: NDArray[np.uint8]) -> None:
        for start in range(0, len(into), CHUNK_BYTES):
            chunk = into[start : start + CHUNK_BYTES]
            self._cipher.update_into(_ZEROS[: len(chunk)], chunk.data)

    def uniform(self, count: int) -> Tensor:
        """In float64, and never 0 or 1."""
        words = np.empty(count, np.uint64)
        self.fill(words.view(np.uint8))
        words >>= np.uint64(12)
        return torch.from_numpy(words.view(np.int64).astype(np.float64)).add_(0.5).mul_(2.0**-52)

    def normal(self, count: int) -> Tensor:
        return self.uniform(count).mul_(2).sub_(1).erfinv_().mul_(2**0.5)

    def laplace(self, count: int) -> Tensor:
        centred = self.uniform(count).mul_(2).sub_(1)
        return centred.abs().log_().copysign_(centred)
