"""Messages over a stream, with heartbeats. The server and the sites use the same class."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from fedcore.layout import Tensors, bytes_of, specs_of
from fedcore.messages import Message, read_message
from fedcore.net.stream import TURN_BYTES, Stream
from fedcore.wire.encoder import HEARTBEAT, encode
from fedcore.wire.frames import Record, Specs, slices
from fedcore.wire.parser import Parse, parse_record, parse_slices

T = TypeVar("T")

BEATS_PER_TIMEOUT = 6
LINGER_SECONDS = 2.0
FRAME_COST = 8192  # handling any frame takes about as long as decrypting this many bytes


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
        self._outbox: asyncio.Queue[Sequence[bytes | memoryview]] = asyncio.Queue()
        self._writer = asyncio.create_task(self._write_all())
        self._beat: asyncio.TimerHandle | None = None
        self._since_turn = 0
        self._in_tensors = False
        self._tensors_at = 0.0

    @property
    def tensors_at(self) -> float:
        """When bytes of a tensor last came in."""
        return self.stream.heard_at if self._in_tensors else self._tensors_at

    def keep_alive(self, idle_seconds: float, *, peer_always_reads: bool) -> None:
        """Send heartbeats, and hang up on a peer that sends nothing, or reads nothing, for this long."""
        stream = self.stream

        def beat() -> None:
            # Counting beats, not seconds, keeps a pause of our own process from looking like the peer's.
            stream.count_stall()
            if (stream.read_stalls or 0) > BEATS_PER_TIMEOUT:
                stream.interrupt(TimeoutError(f"nothing was heard for {idle_seconds:g} s"))
            if peer_always_reads and (stream.write_stalls or 0) > BEATS_PER_TIMEOUT:
                stream.interrupt(TimeoutError(f"it read nothing for {idle_seconds:g} s"))
            if self._beat and self._outbox.empty():
                self._outbox.put_nowait([HEARTBEAT])
            self._beat = self._loop.call_later(idle_seconds / BEATS_PER_TIMEOUT, beat)

        beat()

    def send(self, message: Message, tensors: Tensors | None = None) -> None:
        tensors = tensors or {}
        record = Record(message.fields(), specs_of(tensors))
        self._outbox.put_nowait(list(encode(record, map(bytes_of, tensors.values()))))

    async def receive(self) -> tuple[Message | None, Specs]:
        """The next message, or None for a heartbeat. The caller must then take the announced tensors."""
        record = await self._parse(parse_record())
        return (read_message(record.fields), record.specs) if record else (None, {})

    async def receive_into(self, tensors: Tensors) -> Tensors:
        await self.receive_slices(piece for tensor in tensors.values() for piece in slices(bytes_of(tensor)))
        return tensors

    async def receive_slices(self, storage: Iterable[memoryview]) -> None:
        self._in_tensors = True
        await self._parse(parse_slices(storage))
        self._in_tensors, self._tensors_at = False, self.stream.heard_at

    async def close(self, *, gently: bool) -> None:
        """Gently means that queued messages get a short time to go out and be read."""
        if self._beat:
            self._beat.cancel()
        self._outbox.put_nowait(())
        try:
            if gently:
                await asyncio.wait([self._writer], timeout=LINGER_SECONDS)
        finally:
            flushed = self._writer.done()
            self._writer.cancel()
            try:
                await asyncio.wait([self._writer])
            finally:
                await self.stream.close(LINGER_SECONDS if gently and flushed else 0)

    async def _parse(self, parser: Parse[T]) -> T:
        while True:
            try:
                buffer = next(parser)
            except StopIteration as done:
                result: T = done.value
                return result
            self._traffic.received += len(buffer)
            self._since_turn += len(buffer) + FRAME_COST
            while buffer := self.stream.fill(buffer):
                await self.stream.readable()
                self._since_turn = 0
            if self._since_turn >= TURN_BYTES:
                self._since_turn = 0
                await asyncio.sleep(0)

    async def _write_all(self) -> None:
        # After an error the reader finds the connection closed, once it has read the peer's last words.
        with suppress(OSError):
            while chunks := await self._outbox.get():
                sent = await self.stream.write(chunks)
                self._traffic.sent += sent
                del chunks  # or an idle connection would keep an old model in memory
