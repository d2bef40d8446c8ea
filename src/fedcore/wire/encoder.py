"""From a record and its tensors' bytes to the chunks to send."""

from collections.abc import Iterable, Iterator

import msgpack

from fedcore.wire.frames import PREFIX, RECORD_TAG, SLICE_BYTES, SLICE_TAG, Record, slices

HEARTBEAT = PREFIX.pack(RECORD_TAG, 0)


def encode(record: Record, payloads: Iterable[memoryview] = ()) -> Iterator[bytes | memoryview]:
    """The chunks of one message. Slices are views of `payloads`, not copies."""
    tensors = [(name, *spec) for name, spec in record.specs.items()]
    packed: bytes = msgpack.packb({**record.fields, "tensors": tensors})
    pending = PREFIX.pack(RECORD_TAG, len(packed)) + packed  # goes out with the first slice's prefix
    for payload in payloads:
        for piece in slices(payload):
            yield pending + PREFIX.pack(SLICE_TAG, len(piece))
            yield piece
            pending = b""
    if pending:
        yield pending


def encoded_size(record: Record) -> int:
    """The bytes that `encode` gives for this record and its tensors."""
    sizes = [spec.nbytes for spec in record.specs.values()]
    return sum(map(len, encode(record))) + sum(size + PREFIX.size * -(-size // SLICE_BYTES) for size in sizes)
