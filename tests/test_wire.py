import io
import struct
import tracemalloc

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedcore.errors import ProtocolError
from fedcore.messages import read_message
from fedcore.wire import frames
from fedcore.wire.encoder import HEARTBEAT, encode, encoded_size
from fedcore.wire.frames import Record, TensorSpec, slices
from fedcore.wire.parser import parse_record, parse_slices

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)

scalars = (
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False) | st.text()
)
fields = st.dictionaries(
    st.text().filter(lambda key: key != "tensors"), scalars | st.tuples(scalars, scalars)
)
specs = st.builds(
    TensorSpec, st.sampled_from(list(frames.ITEM_BYTES)), st.lists(st.integers(0, 4), max_size=3).map(tuple)
)


def drive(parser, source, cuts=()):
    """Fill each buffer from `source`, a few bytes at a time as `cuts` says."""
    cuts = iter(cuts)
    try:
        while True:
            buffer = next(parser)
            while buffer:
                if not (count := source.readinto(buffer[: next(cuts, len(buffer))])):
                    raise EOFError
                buffer = buffer[count:]
    except StopIteration as done:
        return done.value


def read(source, cuts=()):
    record = drive(parse_record(), source, cuts)
    payloads = [bytearray(spec.nbytes) for spec in record.specs.values()]
    drive(parse_slices(piece for payload in payloads for piece in slices(memoryview(payload))), source, cuts)
    return record, payloads


def record_of(packed):
    return io.BytesIO(struct.pack(">BI", 0xCE, len(packed)) + packed)


@seeded
@given(
    fields, st.dictionaries(st.text(max_size=9), specs, max_size=4), st.lists(st.integers(1, 9)), st.randoms()
)
def test_a_message_survives_any_split(fields, specs, cuts, random):
    payloads = [random.randbytes(spec.nbytes) for spec in specs.values()]
    stream = io.BytesIO(b"".join(encode(Record(fields, specs), map(memoryview, payloads))) + HEARTBEAT)
    assert read(stream, cuts) == (Record(fields, specs), payloads)
    assert drive(parse_record(), stream) is None
    assert stream.read() == b""


def test_the_stream_is_plain_msgpack():
    data = bytes(range(256)) * 10_000
    record = Record({"type": "x"}, {"w": TensorSpec("uint8", (len(data),))})
    stream = b"".join(encode(record, [memoryview(data)])) + HEARTBEAT
    length, header, *pieces, heartbeat = msgpack.Unpacker(io.BytesIO(stream))
    assert header == {"type": "x", "tensors": [["w", "uint8", [len(data)]]]}
    assert length == len(msgpack.packb(header))
    assert [len(piece) for piece in pieces] == [2**20, 2**20, len(data) - 2**21]
    assert (b"".join(pieces), heartbeat) == (data, 0)


@seeded
@given(st.data())
def test_a_damaged_message_is_read_or_refused_but_never_crashes(data):
    reply = {"type": "reply", "task": 7, "metrics": {"loss": 0.5}, "validation": (3, 2)}
    packed = bytearray(msgpack.packb(reply | {"tensors": [["w", "float32", [2, 3]]]}))
    for _ in range(data.draw(st.integers(1, 4))):
        packed[data.draw(st.integers(0, len(packed) - 1))] = data.draw(st.integers(0, 255))
    try:
        message = read_message(drive(parse_record(), record_of(packed)).fields)
    except ProtocolError:
        return
    assert read_message(message.model_dump()).model_dump_json() == message.model_dump_json()


def with_tensors(*items):
    return msgpack.packb({"tensors": list(items)})


@pytest.mark.parametrize(
    "packed",
    [
        b"\x01",
        b"\x80\x80",
        b"\x81\x01\x01",
        b"\x81\xa1a\xa1\xff",
        b"\x81\xa1a\xd4\x01\x00",
        b"\x81\xa1a" + b"\x91" * 6 + b"\x00",
        b"\x81\xa1a" + b"\x91" * 5000 + b"\x00",
        b"\x81\xa1a\xdd\xff\xff\xff\xff",
        b"\x81\xa1a" + b"\xdc\x9c\x40" * 1000 + b"\x00" * 40_000,
        msgpack.packb({"a": [[[]] * 40_000] * 90}),
        with_tensors(["w", "object", [1]]),
        with_tensors(["w", "int8", [-1]]),
        with_tensors(["w", "int8", [True]]),
        with_tensors(["w", "int8", [1]], ["w", "int8", [1]]),
        with_tensors(["w", "int8", [1] * 17]),
        with_tensors(*([str(n), "int8", []] for n in range(257))),
    ],
    ids=lambda packed: packed[:12].hex(),
)
def test_a_hostile_record_is_refused_in_little_memory(packed):
    source = record_of(packed)
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError):
            drive(parse_record(), source)
        assert tracemalloc.get_traced_memory()[1] < 2**20 + 3 * len(packed)
    finally:
        tracemalloc.stop()


def test_an_oversized_record_is_refused_from_its_prefix():
    with pytest.raises(ProtocolError, match="over the limit"):
        drive(parse_record(), io.BytesIO(b"\xce\xff\xff\xff\xff"))


def test_a_slice_of_the_wrong_length_is_refused():
    with pytest.raises(ProtocolError, match="3 bytes where 4"):
        drive(parse_slices([memoryview(bytearray(4))]), io.BytesIO(b"\xc6\0\0\0\3abc"))


@pytest.mark.parametrize("count", [0, 5, 2**18, 2**18 + 1])
def test_a_simulation_is_charged_the_bytes_that_would_be_sent(count):
    record = Record({"type": "reply"}, {"x": TensorSpec("float32", (count,))})
    assert encoded_size(record) == sum(map(len, encode(record, [memoryview(bytes(4 * count))])))
