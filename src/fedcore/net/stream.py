"""TLS on a non-blocking socket.

asyncio's TLS transport would do for the data, but it drops the alert that tells a site why its
certificate failed, and it holds large buffers for every connection. Here bytes go between their final
storage and the socket, and the socket's own buffer is the back-pressure.
"""

import asyncio
import socket
import ssl
from collections.abc import Iterable
from contextlib import suppress

from cryptography import x509

TURN = 64  # TLS records that one connection may move before the others get a turn


class Stream:
    def __init__(self, raw: socket.socket, context: ssl.SSLContext, server_name: str | None = None) -> None:
        raw.setblocking(False)
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = context.wrap_socket(
            raw, server_side=server_name is None, server_hostname=server_name, do_handshake_on_connect=False
        )
        self._descriptor = self._socket.fileno()
        self._loop = asyncio.get_running_loop()
        self._moves = 0
        self._reading: asyncio.Future[bool] | None = None
        self._interruption: Exception | None = None
        self.read_timeout: float | None = None
        self.write_timeout: float | None = None

    async def handshake(self) -> None:
        while True:
            try:
                return self._socket.do_handshake()
            except ssl.SSLWantReadError:
                await self._readable()
            except ssl.SSLWantWriteError:
                await self._writable()

    def peer_certificate(self) -> x509.Certificate:
        return x509.load_der_x509_certificate(self._socket.getpeercert(binary_form=True) or b"")

    def describe(self) -> str:
        cipher, version, _ = self._socket.cipher() or ("", "", 0)
        return f"{version}, {cipher}"

    async def fill(self, buffer: memoryview) -> None:
        read, alive = self._socket.read, True
        while buffer:
            if self._interruption:
                raise self._interruption
            try:
                count: int = read(len(buffer), buffer)  # type: ignore[assignment]
            except ssl.SSLWantReadError:
                # Look once more after a timeout: it may be this process that was held up.
                if not alive:
                    raise TimeoutError(f"nothing was heard for {self.read_timeout:g} s") from None
                alive = await self._readable()
                continue
            if not count:
                raise ConnectionError("the connection closed")
            buffer, alive = buffer[count:], True
            self._moves += 1
            if self._moves >= TURN:
                await self._yield()

    async def write(self, chunks: Iterable[bytes | memoryview], *, bulk: bool) -> int:
        write, total, alive = self._socket.write, 0, True
        if bulk:
            self._cork(True)
        for chunk in chunks:
            total += len(chunk)
            while chunk:
                try:
                    chunk, alive = chunk[write(chunk) :], True
                except ssl.SSLWantWriteError:
                    if not alive:
                        raise TimeoutError(f"it read nothing for {self.write_timeout:g} s") from None
                    alive = await self._writable()
                self._moves += 1
                if self._moves >= TURN:
                    await self._yield()
        if bulk:
            self._cork(False)
        return total

    def interrupt(self, error: Exception) -> None:
        """Make the present or next read raise `error`."""
        self._interruption = self._interruption or error
        if self._reading:
            _settle(self._reading, True)

    async def close(self, linger: float = 0) -> None:
        """Closing with unread input resets the connection, and the peer may lose our last words.
        So, for up to `linger` seconds, wait for the peer to close first."""
        try:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)  # from here on, reads bypass TLS
                async with asyncio.timeout(linger):
                    while linger:
                        await self._readable()
                        with suppress(BlockingIOError):
                            if not self._socket.recv(1 << 16):
                                break
        finally:
            self._socket.close()

    def _cork(self, corked: bool) -> None:
        # Otherwise every 16 KiB TLS record is a packet of its own.
        if hasattr(socket, "TCP_CORK"):
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, corked)

    async def _yield(self) -> None:
        self._moves = 0
        await asyncio.sleep(0)

    async def _readable(self) -> bool:
        ready = self._reading = self._loop.create_future()
        self._loop.add_reader(self._descriptor, _settle, ready, True)
        try:
            return await self._wait(ready, self.read_timeout)
        finally:
            self._loop.remove_reader(self._descriptor)

    async def _writable(self) -> bool:
        ready = self._loop.create_future()
        self._loop.add_writer(self._descriptor, _settle, ready, True)
        try:
            return await self._wait(ready, self.write_timeout)
        finally:
            self._loop.remove_writer(self._descriptor)

    async def _wait(self, ready: "asyncio.Future[bool]", timeout: float | None) -> bool:
        timer = timeout and self._loop.call_later(timeout, _settle, ready, False)
        try:
            return await ready
        finally:
            if timer:
                timer.cancel()


def _settle(future: "asyncio.Future[bool]", result: bool) -> None:
    if not future.done():
        future.set_result(result)
