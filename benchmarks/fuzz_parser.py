"""Coverage-guided fuzzing of the parser and of the message schemas.

    .venv/bin/pip install atheris
    .venv/bin/python benchmarks/fuzz_parser.py -max_total_time=300

It fails on any exception but ProtocolError, on an input that takes 2 s, and on allocation past the limits.
"""

import io
import sys
import tempfile
import tracemalloc
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["fedcore"]):
    from fedcore import messages
    from fedcore.completion import make_job
    from fedcore.errors import ProtocolError
    from fedcore.wire.encoder import HEARTBEAT, encode
    from fedcore.wire.frames import MAX_RECORD_BYTES, Record, TensorSpec, slices, total_bytes
    from fedcore.wire.parser import parse_record, parse_slices

MOST_TENSOR_BYTES = 4096  # stands in for the layout, which the caller checks before it allocates
SEEDS = [
    messages.Hello(site="north"),
    messages.Welcome(run="0" * 16, job=make_job({}), share=1),
    messages.Ready(entries=[("w", "trainable", "float32", (2, 3), None)], frozen_digest="0", examples=9),
    messages.Task(id=7, kind="train", lineage=(5, 3)),
    messages.Reply(task=7, examples=9, metrics={"loss": 0.5}, validation=(3, 2)),
    messages.Failure(task=7, reason="x" * 600),
]


def drive(parser, source):
    try:
        while True:
            buffer = next(parser)
            if source.readinto(buffer) < len(buffer):
                raise EOFError
    except StopIteration as done:
        return done.value


def read_stream(data):
    source = io.BytesIO(data)
    try:
        while True:
            if record := drive(parse_record(), source):
                messages.read_message(record.fields)
                if total_bytes(record.specs) > MOST_TENSOR_BYTES:
                    return
                storage = [memoryview(bytearray(spec.nbytes)) for spec in record.specs.values()]
                drive(parse_slices(piece for tensor in storage for piece in slices(tensor)), source)
    except (ProtocolError, EOFError):
        return


def one_input(data):
    tracemalloc.reset_peak()
    before = tracemalloc.get_traced_memory()[0]
    read_stream(data)
    # Again as one record's body, so that mutations need not keep the length prefix right.
    read_stream(b"\xce" + len(data[5:]).to_bytes(4) + data[5:])
    assert tracemalloc.get_traced_memory()[1] - before < MAX_RECORD_BYTES + 2**20 + 100 * len(data)


def main():
    corpus = Path(tempfile.mkdtemp(prefix="fedcore-fuzz-"))
    for number, message in enumerate(SEEDS):
        plain = b"".join(encode(Record(message.model_dump(), {})))
        record = Record(message.model_dump(), {"w": TensorSpec("float32", (2, 3))})
        (corpus / f"plain-{number}").write_bytes(plain)
        (corpus / f"tensors-{number}").write_bytes(
            b"".join(encode(record, [memoryview(bytes(24))])) + HEARTBEAT
        )
        read_stream(plain)  # builds the schemas, which would otherwise count as the first input's memory
    tracemalloc.start()
    options = ["-timeout=2", "-max_len=16384", f"-artifact_prefix={corpus}/", *sys.argv[1:], str(corpus)]
    atheris.Setup([sys.argv[0], *options], one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
