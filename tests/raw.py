"""Both ends of the protocol, written from docs/protocol.md with plain sockets and msgpack.

They share no code with the package, and will say anything.
"""

import socket
import ssl
import struct

import msgpack
import numpy as np

SLICE = 2**20


def framed(fields, tensors=None, announce=None):
    tensors = tensors or {}
    specs = announce or [[name, str(array.dtype), list(array.shape)] for name, array in tensors.items()]
    record = msgpack.packb({**fields, "tensors": specs})
    parts = [struct.pack(">BI", 0xCE, len(record)), record]
    for data in (array.tobytes() for array in tensors.values()):
        for start in range(0, len(data), SLICE):
            parts += [struct.pack(">BI", 0xC6, len(data[start : start + SLICE])), data[start : start + SLICE]]
    return b"".join(parts)


def vector(values):
    return {"trainable.float32": np.array(values, np.float32)}


class Speaker:
    def __init__(self, tls):
        self.socket = tls
        self.socket.settimeout(60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._objects = msgpack.Unpacker()

    def send(self, kind, /, tensors=None, announce=None, **fields):
        self.socket.sendall(framed({"type": kind, **fields}, tensors, announce))

    def _next(self):
        """The stream is plain msgpack, so the library's own reader will do."""
        while True:
            for item in self._objects:
                return item
            if not (data := self.socket.recv(1 << 16)):
                raise ConnectionError("closed")
            self._objects.feed(data)

    def receive(self, kind=None):
        """The next message, or the next of this type. Its "tensors" become arrays."""
        while True:
            if self._next() == 0:
                continue
            message, arrays = self._next(), {}
            for name, dtype, shape in message["tensors"]:
                data = b""
                while len(data) < np.prod(shape) * np.dtype(dtype).itemsize:
                    data += self._next()
                arrays[name] = np.frombuffer(data, dtype).reshape(shape)
            if kind in (None, message["type"]):
                return message | {"tensors": arrays}

    def close(self):
        self.socket.close()


def client_context(identity, authority=None):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(authority or identity)
    if identity:
        context.load_cert_chain(identity)
    return context


class RawSite(Speaker):
    def __init__(self, port, identity, site, size=3, hello=True, ready=True, holding=None, context=None):
        context = context or client_context(identity)
        super().__init__(
            context.wrap_socket(socket.create_connection(("127.0.0.1", port)), server_hostname="localhost")
        )
        self._size = size
        if hello:
            self.send("hello", protocol=1, site=site)
            self.receive("welcome")
            if ready:
                entries = [["w", "trainable", "float32", [size], None]]
                self.send("ready", entries=entries, frozen_digest=NO_FROZEN, examples=10, holding=holding)

    def task(self):
        """The next training task, or the finish. It supplies zeros if asked for the initial weights."""
        while (task := self.receive("task"))["kind"] == "upload":
            self.send("reply", vector([0] * self._size), task=task["id"])
        return task

    def reply(self, task, step=0.0, **fields):
        trained = vector(task["tensors"]["trainable.float32"] + step)
        self.send("reply", trained, **{"task": task["id"], "examples": 10} | fields)

    def finish(self):
        while (task := self.task())["kind"] != "finish":
            self.reply(task)
        self.send("goodbye")
        return task["tensors"]["trainable.float32"]


NO_FROZEN = "99aa06d3014798d86001c324468d497f"  # XXH3-128 of no bytes


class RawServer:
    def __init__(self, certs):
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._context.load_cert_chain(certs / "server.pem")
        self._listening = socket.create_server(("127.0.0.1", 0))
        self._listening.settimeout(60)
        self.port = self._listening.getsockname()[1]

    def welcome(self, job, run="0" * 16, **fields):
        site = Speaker(self._context.wrap_socket(self._listening.accept()[0], server_side=True))
        site.receive("hello")
        site.send("admitted", idle_seconds=60)
        site.send("welcome", run=run, share=0, job=job, **fields)
        return site

    def close(self):
        self._listening.close()
