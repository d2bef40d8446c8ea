"""Room for uploads, so that the server's memory does not grow with the number of sites.

An upload without credit is simply not read, and TCP holds its sender back. When those with credit are
slow, the rest go to disk instead: otherwise thin links would take turns, where they could all run at once.
"""

import asyncio
import mmap
import tempfile
import weakref
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedcore.errors import FedcoreError
from fedcore.layout import DTYPES, Tensors, allocate
from fedcore.net.connection import Connection
from fedcore.wire.frames import SLICE_BYTES, Specs, TensorSpec, total_bytes

BUDGET_BYTES = 64 * 2**20
ALWAYS_ROOM_FOR = 2  # one arriving while another is folded
SLOW_BYTES_PER_SECOND = 100e6
RECYCLED_BYTES = range(16 * 2**20, 256 * 2**20)  # malloc reuses smaller blocks; larger are too dear to keep
ALIGNMENT = 64


class Credit:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._bytes = 0
        self._holders = 0
        self._moved_at = 0.0
        self._queue: deque[tuple[int, asyncio.Future[None]]] = deque()

    async def acquire(self, size: int) -> int:
        """Wait for credit while the queue moves. Returns `size`, or 0 if the queue has stalled."""
        if not size:
            return 0
        granted = self._loop.create_future()
        self._queue.append((size, granted))
        self._grant()
        patience = 0.5 + size / SLOW_BYTES_PER_SECOND
        while not granted.done():
            if (left := self._moved_at + patience - self._loop.time()) <= 0:
                granted.cancel()
                return 0
            await asyncio.wait([granted], timeout=left)
        return size

    def release(self, size: int) -> None:
        if size:
            self._bytes -= size
            self._holders -= 1
            self._grant()

    def _grant(self) -> None:
        while self._queue:
            size, granted = self._queue[0]
            if not granted.cancelled():
                if self._holders >= ALWAYS_ROOM_FOR and self._bytes + size > BUDGET_BYTES:
                    return
                self._bytes += size
                self._holders += 1
                self._moved_at = self._loop.time()
                granted.set_result(None)
            self._queue.popleft()


class Recycler:
    """Storage for uploads that comes back when its tensor dies. The kernel clears fresh memory first,
    which for a large model is a sixth of the work of receiving it."""

    def __init__(self) -> None:
        self._spare: deque[NDArray[np.uint8]] = deque(maxlen=ALWAYS_ROOM_FOR)

    def allocate(self, specs: Specs) -> Tensors:
        return {name: self._allocate(spec) for name, spec in specs.items()}

    def _allocate(self, spec: TensorSpec) -> Tensor:
        if spec.nbytes not in RECYCLED_BYTES:
            return allocate(DTYPES[spec.dtype], *spec.shape)
        memory = self._spare.pop() if self._spare else None
        if memory is None or memory.nbytes != spec.nbytes:
            memory = np.empty(spec.nbytes, np.uint8)
        lease = memory[:]  # lives exactly as long as the tensor and its views
        weakref.finalize(lease, self._spare.append, memory)
        return torch.from_numpy(lease).view(DTYPES[spec.dtype]).view(spec.shape)


class SpillFailed(FedcoreError):
    pass


class Uploads:
    def __init__(self, spill_to: Path) -> None:
        self.credit = Credit()
        self._recycler = Recycler()
        self._spill_to = spill_to

    async def receive(self, connection: Connection, specs: Specs, credit: int) -> Tensors:
        """Into memory if `credit` covers it. The credit is given back if the upload breaks off."""
        try:
            if credit < total_bytes(specs):
                return await _spill(connection, specs, self._spill_to)
            return await connection.receive_into(self._recycler.allocate(specs))
        except BaseException:
            self.credit.release(credit)
            raise


async def _spill(connection: Connection, specs: Specs, folder: Path) -> Tensors:
    """Receive into a nameless file. The tensors map it, and take no memory until they are read."""
    offsets, end = {}, 0
    for name, spec in specs.items():
        offsets[name], end = end, end + spec.nbytes + -spec.nbytes % ALIGNMENT

    def into(file: IO[bytes]) -> Iterator[memoryview]:
        for name, spec in specs.items():
            file.seek(offsets[name])
            for piece in _scratch_slices(spec.nbytes):
                yield piece
                try:
                    file.write(piece)
                    file.flush()
                except OSError as error:
                    raise SpillFailed(f"the server could not store its upload: {error.strerror}") from None

    with tempfile.TemporaryFile(dir=folder) as file:
        await connection.receive_slices(into(file))
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    data = torch.frombuffer(mapped, dtype=torch.uint8)
    return {
        name: data[offsets[name] : offsets[name] + spec.nbytes].view(DTYPES[spec.dtype]).view(spec.shape)
        if spec.nbytes
        else allocate(DTYPES[spec.dtype], *spec.shape)
        for name, spec in specs.items()
    }


async def discard(connection: Connection, specs: Specs) -> None:
    await connection.receive_slices(
        piece for spec in specs.values() for piece in _scratch_slices(spec.nbytes)
    )


def _scratch_slices(size: int) -> Iterator[memoryview]:
    scratch = memoryview(bytearray(min(size, SLICE_BYTES)))
    return (scratch[: size - start] for start in range(0, size, SLICE_BYTES))
