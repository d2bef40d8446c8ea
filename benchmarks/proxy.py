"""A loopback TCP proxy that cuts, stalls, delays and throttles its connections."""

import socket
import threading
import time
from contextlib import suppress

OVERSLEEP = 0.002  # made up for afterwards, or the line would be slower than it says


class Proxy:
    def __init__(self, target_port, mbps=None):
        """All connections share `mbps` megabits a second, in each direction."""
        self._mbps, self._free_at, self._lock = mbps, {True: 0.0, False: 0.0}, threading.Lock()
        self._target = ("127.0.0.1", target_port)
        self._listening = socket.create_server(("127.0.0.1", 0))
        self.port = self._listening.getsockname()[1]
        self._pairs = []
        self._stalled_until = self._delayed_until = 0.0
        self.bytes_up = 0
        self.cut_after_bytes_up = None
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        pairs, self._pairs = self._pairs, []
        for pair in pairs:
            _shut(*pair)

    def stall(self, seconds):
        """Pass nothing on, without closing anything: what a dead route looks like."""
        self._stalled_until = time.monotonic() + seconds

    def delay(self, seconds):
        self._delayed_until = time.monotonic() + seconds

    def close(self):
        _shut(self._listening)
        self._listening.close()
        self.cut()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=self._listening.accept()[:1], daemon=True).start()

    def _relay(self, near):
        with suppress(OSError), near, socket.create_connection(self._target) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._pairs.append((near, far))
            down = threading.Thread(target=self._pump, args=(far, near, False), daemon=True)
            down.start()
            self._pump(near, far, True)
            down.join()

    def _wait_for_the_line(self, size, upwards):
        with self._lock:
            start = max(self._free_at[upwards], time.monotonic() - OVERSLEEP)
            until = self._free_at[upwards] = start + size * 8e-6 / self._mbps
        time.sleep(max(0, until - time.monotonic()))

    def _pump(self, source, sink, upwards):
        try:
            while data := source.recv(1 << 16):
                while time.monotonic() < self._stalled_until:
                    time.sleep(0.02)
                if time.monotonic() < self._delayed_until:
                    time.sleep(0.1)
                if self._mbps:
                    self._wait_for_the_line(len(data), upwards)
                self.bytes_up += len(data) * upwards
                if self.cut_after_bytes_up is not None and self.bytes_up > self.cut_after_bytes_up:
                    self.cut_after_bytes_up = None
                    self.cut()
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
        except OSError:
            _shut(source, sink)


def _shut(*sockets):
    for end in sockets:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
