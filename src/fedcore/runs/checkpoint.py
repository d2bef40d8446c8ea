"""A checkpoint: a safetensors file whose metadata holds the run's state as JSON, and a checksum of both."""

import json
from pathlib import Path
from typing import NamedTuple

import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from fedcore.errors import Refused
from fedcore.files import replacing
from fedcore.layout import Tensors, bytes_of, specs_of

FORMAT = "1"


class Checkpoint(NamedTuple):
    state: str
    tensors: Tensors
    events_bytes: int = 0  # how much of the event log belongs to this state

    def checksum(self) -> str:
        specs = sorted(specs_of(self.tensors).items())
        digest = xxhash.xxh3_128(json.dumps([self.state, self.events_bytes, specs]).encode())
        for name in sorted(self.tensors):
            digest.update(bytes_of(self.tensors[name]))
        return digest.hexdigest()


def write_checkpoint(path: Path, checkpoint: Checkpoint, keep_old_as: Path | None = None) -> None:
    metadata = {
        "fedcore_checkpoint": FORMAT,
        "state": checkpoint.state,
        "events_bytes": str(checkpoint.events_bytes),
        "checksum": checkpoint.checksum(),
    }
    with replacing(path, keep_old_as=keep_old_as) as draft:
        save_file(dict(checkpoint.tensors), draft, metadata)


def read_checkpoint(path: Path) -> Checkpoint | None:
    """None if the file is missing, unreadable or damaged."""
    try:
        with safe_open(path, "pt", backend="pread") as file:
            metadata = file.metadata() or {}
            if int(metadata["fedcore_checkpoint"]) > int(FORMAT):
                raise Refused(f"{path} was written by a newer fedcore. Upgrade to resume this run.")
            tensors = {name: file.get_tensor(name) for name in list(file.keys())}
        checkpoint = Checkpoint(metadata["state"], tensors, int(metadata["events_bytes"]))
        return checkpoint if checkpoint.checksum() == metadata["checksum"] else None
    except (OSError, SafetensorError, KeyError, ValueError):
        return None
