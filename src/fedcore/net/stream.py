"""TLS on a non-blocking socket.

asyncio's TLS transport would do for the data, but it drops the alert that tells a site why its
certificate failed, and it holds large buffers for every connection. Here bytes go between their final
storage and the socket, and the socket's own buffer is the back-pressure.
"""

import asyncio
import socket
import ssl
import time
from collections.abc import Sequence
from contextlib import suppress

from cryptography import x509

TURN_BYTES = 2**20  # what one connection may move before the others get a turn


class Stream:
    def __init__(self, raw: socket.socket, context: ssl.SSLContext, server_name: str | None = None) -> None:
        raw.setblocking(False)
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = context.wrap_socket(
            raw, server_side=server_name is None, server_hostname=server_name, do_handshake_on_connect=False
        )
        self._descriptor = self._socket.fileno()
        self._loop = asyncio.get_running_loop()
        self._reading: asyncio.Future[None] | None = None
        self._watching = False  # the reader stays registered between waits, which saves system calls
        self._interruption: Exception | None = None
        # Calls of `count_stall` since the waiting read, or write, last moved. None while none waits.
        self.read_stalls: int | None = None
        self.write_stalls: int | None = None
        self.heard_at = 0.0

    async def handshake(self) -> None:
        while True:
            try:
                return self._socket.do_handshake()
            except ssl.SSLWantReadError:
                await self.readable()
            except ssl.SSLWantWriteError:
                await self._writable()

    def peer_certificate(self) -> x509.Certificate:
        return x509.load_der_x509_certificate(self._socket.getpeercert(binary_form=True) or b"")

    def describe(self) -> str:
        cipher, version, _ = self._socket.cipher() or ("", "", 0)
        return f"{version}, {cipher}"

    def fill(self, buffer: memoryview) -> memoryview:
        """Read what has arrived into `buffer`. Returns the part still empty."""
        if self._interruption:
            raise self._interruption
        read, done, size = self._socket.read, 0, len(buffer)
        try:
            while done < size:
                count: int = read(size - done, buffer[done:])  # type: ignore[assignment]
                if not count:
                    raise ConnectionError("the connection closed")
                done += count
        except ssl.SSLWantReadError:
            pass
        if done:
            self.heard_at = time.monotonic()
        return buffer[done:]

    async def write(self, chunks: Sequence[bytes | memoryview]) -> int:
        write, total, bulk = self._socket.write, 0, len(chunks) > 1
        if bulk:
            self._cork(True)
        for chunk in chunks:
            done, size = 0, len(chunk)
            while done < size:
                try:
                    done += write(chunk[done:])
                except ssl.SSLWantWriteError:
                    await self._writable()
            total += size
            if size >= TURN_BYTES:
                await asyncio.sleep(0)
        if bulk:
            self._cork(False)
        return total

    def count_stall(self) -> None:
        if self.read_stalls is not None:
            self.read_stalls += 1
        if self.write_stalls is not None:
            self.write_stalls += 1

    def interrupt(self, error: Exception) -> None:
        """Make the present or next read raise `error`."""
        self._interruption = self._interruption or error
        if self._reading:
            _settle(self._reading)

    async def close(self, linger: float = 0) -> None:
        """Closing with unread input resets the connection, and the peer may lose our last words.
        So, for up to `linger` seconds, wait for the peer to close first."""
        self._interruption = None
        try:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)  # from here on, reads bypass TLS
                async with asyncio.timeout(linger):
                    while linger:
                        try:
                            if not self._socket.recv(1 << 16):
                                break
                            await asyncio.sleep(0)
                        except BlockingIOError:
                            await self.readable()
        finally:
            self._loop.remove_reader(self._descriptor)
            self._socket.close()

    def _cork(self, corked: bool) -> None:
        # Otherwise every 16 KiB TLS record is a packet of its own.
        if hasattr(socket, "TCP_CORK"):
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, corked)

    async def readable(self) -> None:
        """Call only after a read found nothing. uvloop reports a reset once, and then stops watching."""
        if self._interruption:
            raise self._interruption
        if not self._watching:
            self._watching = True
            self._loop.add_reader(self._descriptor, self._on_readable)
        self._reading, self.read_stalls = self._loop.create_future(), 0
        try:
            await self._reading
        finally:
            self._reading = self.read_stalls = None

    def _on_readable(self) -> None:
        if self._reading:
            _settle(self._reading)
        else:
            self._watching = False
            self._loop.remove_reader(self._descriptor)

    async def _writable(self) -> None:
        ready, self.write_stalls = self._loop.create_future(), 0
        self._loop.add_writer(self._descriptor, _settle, ready)
        try:
            await ready
        finally:
            self.write_stalls = None
            self._loop.remove_writer(self._descriptor)


def _settle(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)
