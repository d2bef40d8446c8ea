"""Messages over a stream, with heartbeats. The server and the sites use the same class."""

import asyncio
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from fedcore.layout import Tensors, allocate_all, bytes_of, specs_of
from fedcore.messages import Message, read_message
from fedcore.net.stream import Stream
from fedcore.wire.encoder import HEARTBEAT, encode
from fedcore.wire.frames import Record, Specs, slices
from fedcore.wire.parser import Parse, parse_record, parse_slices

T = TypeVar("T")

BEATS_PER_TIMEOUT = 6
LINGER_SECONDS = 2.0


@dataclass
class Traffic:
    """Bytes as encoded, before TLS."""

    sent: int = 0
    received: int = 0


class Connection:
    """One task reads, by calling `receive`. Sending never waits: a task of our own does the writing."""

    def __init__(self, stream: Stream, traffic: Traffic | None = None) -> None:
        self.stream = stream
        self._traffic = traffic or Traffic()
        self._loop = asyncio.get_running_loop()
        self._outbox: asyncio.Queue[tuple[Message | None, Tensors] | None] = asyncio.Queue()
        self._writer = asyncio.create_task(self._write_all())
        self._beat: asyncio.TimerHandle | None = None
        self.slice_at = 0.0  # when a slice of a tensor last came in

    def keep_alive(self, idle_seconds: float) -> None:
        """Send heartbeats, and hang up on a peer that sends nothing for this long."""

        def beat() -> None:
            if self._beat and self._outbox.empty():
                self._outbox.put_nowait((None, {}))
            self._beat = self._loop.call_later(idle_seconds / BEATS_PER_TIMEOUT, beat)

        self.stream.read_timeout = idle_seconds
        beat()

    def send(self, message: Message, tensors: Tensors | None = None) -> None:
        self._outbox.put_nowait((message, tensors or {}))

    async def receive(self) -> tuple[Message | None, Specs]:
        """The next message, or None for a heartbeat. The caller must then take the announced tensors."""
        record = await self._parse(parse_record())
        return (read_message(record.fields), record.specs) if record else (None, {})

    async def receive_tensors(self, specs: Specs) -> Tensors:
        tensors = allocate_all(specs)
        await self.receive_slices(piece for tensor in tensors.values() for piece in slices(bytes_of(tensor)))
        return tensors

    async def receive_slices(self, storage: Iterable[memoryview]) -> None:
        def timed() -> Iterator[memoryview]:
            for piece in storage:
                yield piece
                self.slice_at = time.monotonic()

        await self._parse(parse_slices(timed()))

    async def close(self, *, gently: bool) -> None:
        """Gently means that queued messages get a short time to go out and be read."""
        if self._beat:
            self._beat.cancel()
        self._outbox.put_nowait(None)
        try:
            if gently:
                await asyncio.wait([self._writer], timeout=LINGER_SECONDS)
        finally:
            flushed = self._writer.done()
            self._writer.cancel()
            with suppress(asyncio.CancelledError):
                await self._writer
            await self.stream.close(LINGER_SECONDS if gently and flushed else 0)

    async def _parse(self, parser: Parse[T]) -> T:
        while True:
            try:
                buffer = next(parser)
            except StopIteration as done:
                result: T = done.value
                return result
            await self.stream.fill(buffer)
            self._traffic.received += len(buffer)

    async def _write_all(self) -> None:
        try:
            while item := await self._outbox.get():
                await self._write(*item)
                del item  # or an idle connection would keep an old model in memory
        except TimeoutError as error:
            self.stream.interrupt(error)
        except OSError:
            pass  # the reader finds the connection closed, after reading the peer's last words

    async def _write(self, message: Message | None, tensors: Tensors) -> None:
        chunks: Iterable[bytes | memoryview] = [HEARTBEAT]
        if message:
            chunks = encode(Record(message.model_dump(), specs_of(tensors)), map(bytes_of, tensors.values()))
        sent = await self.stream.write(chunks, bulk=bool(tensors))
        self._traffic.sent += sent
