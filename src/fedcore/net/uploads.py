"""Room for uploads, so that the server's memory does not grow with the number of sites.

An upload without credit is simply not read, and TCP holds its sender back. When those with credit are
slow, the rest go to disk instead: otherwise thin links would take turns, where they could all run at once.
"""

import asyncio
import mmap
import tempfile
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import torch

from fedcore.errors import FedcoreError
from fedcore.layout import DTYPES, Tensors, allocate
from fedcore.net.connection import Connection
from fedcore.wire.frames import SLICE_BYTES, Specs

BUDGET_BYTES = 64 * 2**20
ALWAYS_ROOM_FOR = 2  # one arriving while another is folded
SLOW_BYTES_PER_SECOND = 100e6
ALIGNMENT = 64


class Credit:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._bytes = 0
        self._holders = 0
        self._moved_at = 0.0
        self._queue: deque[tuple[int, asyncio.Future[None]]] = deque()

    async def acquire(self, size: int) -> bool:
        """Wait for credit while the queue moves. False means that it has stalled."""
        granted = self._loop.create_future()
        self._queue.append((size, granted))
        self._grant()
        patience = 0.5 + size / SLOW_BYTES_PER_SECOND
        while not granted.done():
            if (left := self._moved_at + patience - self._loop.time()) <= 0:
                granted.cancel()
                return False
            await asyncio.wait([granted], timeout=left)
        return True

    def release(self, size: int) -> None:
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


class SpillFailed(FedcoreError):
    pass


async def spill(connection: Connection, specs: Specs, folder: Path) -> Tensors:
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
