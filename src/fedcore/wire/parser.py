"""The parser. It does no I/O: each generator yields the buffer that the next bytes of the stream must fill.

So it never sees how the stream was split, and it allocates nothing for tensors: the caller has checked
their specs by then, and supplies their final storage.
"""

from collections.abc import Generator, Iterable
from typing import Any, TypeVar

import msgpack

from fedcore.errors import ProtocolError
from fedcore.wire import frames
from fedcore.wire.frames import PREFIX, Record, TensorSpec

T = TypeVar("T")
Parse = Generator[memoryview, None, T]

SMALL_RECORD_BYTES = 512  # too small to announce lists of any size that matters


def parse_record() -> Parse[Record | None]:
    """Read one record, or a heartbeat, which gives None."""
    length = yield from _parse_prefix(frames.RECORD_TAG)
    if length == 0:
        return None
    if length > frames.MAX_RECORD_BYTES:
        raise ProtocolError(f"a record of {length:,} bytes is over the limit of {frames.MAX_RECORD_BYTES:,}")
    packed = bytearray(length)
    yield memoryview(packed)
    fields = _unpack(packed)
    return Record(fields, _parse_specs(fields.pop("tensors", ())))


def parse_slices(storage: Iterable[memoryview]) -> Parse[None]:
    """Read tensors' bytes into `storage`, which holds one buffer for each slice."""
    for piece in storage:
        length = yield from _parse_prefix(frames.SLICE_TAG)
        if length != len(piece):
            raise ProtocolError(f"a slice has {length:,} bytes where {len(piece):,} were due")
        yield piece


def _parse_prefix(expected_tag: int) -> Parse[int]:
    prefix = bytearray(PREFIX.size)
    yield memoryview(prefix)
    tag, length = PREFIX.unpack(prefix)
    if tag != expected_tag:
        raise ProtocolError(f"a frame starts with {tag:#04x} where {expected_tag:#04x} was due")
    return int(length)


def _unpack(packed: bytearray) -> dict[str, Any]:
    containers = 0

    def count(container: T) -> T:
        nonlocal containers
        containers += 1
        if containers > frames.MAX_RECORD_CONTAINERS:
            raise ProtocolError("a record holds too many lists and maps")
        return container

    try:
        # msgpack allocates a list at its announced length. Skipping builds nothing, and proves first
        # that every announced item is really there.
        if len(packed) > SMALL_RECORD_BYTES:
            scout = msgpack.Unpacker(max_buffer_size=len(packed))
            scout.feed(packed)
            scout.skip()
        fields = msgpack.unpackb(
            packed,
            use_list=False,
            list_hook=count,
            object_hook=count,
            ext_hook=lambda *_: None,
            max_array_len=min(len(packed), frames.MAX_LIST_LENGTH),
            max_map_len=frames.MAX_MAP_LENGTH,
            max_ext_len=0,
        )
    except (ValueError, msgpack.UnpackException) as error:
        raise ProtocolError(f"a record is not valid msgpack within the limits ({error!r:.80})") from None
    if not isinstance(fields, dict):
        raise ProtocolError("a record is not a map")
    _check_depth(fields, frames.MAX_RECORD_DEPTH)
    return fields


def _check_depth(container: dict[str, Any] | tuple[Any, ...], allowed: int) -> None:
    if allowed == 0:
        raise ProtocolError(f"a record is nested more than {frames.MAX_RECORD_DEPTH} deep")
    for item in container.values() if isinstance(container, dict) else container:
        if isinstance(item, (dict, tuple)):
            _check_depth(item, allowed - 1)


def _parse_specs(announced: Any) -> dict[str, TensorSpec]:
    if not isinstance(announced, tuple) or len(announced) > frames.MAX_TENSORS:
        raise ProtocolError(f"'tensors' is not a list of at most {frames.MAX_TENSORS} items")
    specs = {}
    for item in announced:
        match item:
            case (str(name), str(dtype), tuple(shape)) if (
                name not in specs
                and len(name) <= 200
                and dtype in frames.ITEM_BYTES
                and len(shape) <= frames.MAX_DIMENSIONS
                and all(type(size) is int and size >= 0 for size in shape)
            ):
                specs[name] = TensorSpec(dtype, shape)
            case _:
                raise ProtocolError("a tensor is not described by a new name, a known dtype and a shape")
    return specs
