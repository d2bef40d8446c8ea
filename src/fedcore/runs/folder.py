"""Everything that a run reads from and writes to disk."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError
from safetensors.torch import save_file

from fedcore.errors import FedcoreError
from fedcore.files import replacing, write_atomically
from fedcore.job import Job
from fedcore.layout import Tensors
from fedcore.preparation import Preparation
from fedcore.runs.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from fedcore.runs.claim import (
    BUDGET,
    CHECKPOINT,
    EVENTS,
    EXPLANATION,
    JOB,
    LEDGER,
    LOCK,
    MODEL,
    SUMMARY,
    claim,
)
from fedcore.runs.model_file import write_model

EVENTS_FORMAT = 1
PREVIOUS = "checkpoint.previous.safetensors"
PREPARATION = "checkpoint.preparation.safetensors"
FROZEN = "checkpoint.frozen.safetensors"

Event = dict[str, Any]
Listener = Callable[[Event], None]


class RunFolder:
    def __init__(self, job: Job, out: Path | None, listener: Listener, *, fresh: bool = False) -> None:
        self._ours = out is None or not out.exists()
        self.path, self._lock = claim(job, out, fresh=fresh)
        self._job = job
        self._listener = listener
        with self.writing():
            self._events = (self.path / EVENTS).open("ab")
            write_atomically(self.path / JOB, job.to_toml())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # a full disk has been reported already
            self._events.close()
        is_void = not (self.resumable or (self.path / MODEL).exists())
        if is_void:  # it never started, so leave nothing in a later job's way
            for name in (JOB, EVENTS, LEDGER, BUDGET):
                (self.path / name).unlink(missing_ok=True)
        self._lock.release()
        if is_void:
            with suppress(OSError):
                (self.path / LOCK).unlink(missing_ok=True)
                if self._ours:
                    self.path.rmdir()

    @property
    def resumable(self) -> bool:
        return (self.path / CHECKPOINT).exists() or (self.path / PREVIOUS).exists()

    def log(self, event: Event) -> None:
        with self.writing():
            self._events.write(json.dumps(event).encode() + b"\n")
            if event["event"] != "update":  # the many updates go out with their round
                self._events.flush()
        self._listener(event)

    def events(self, kind: str) -> Iterator[Event]:
        self.events_bytes()
        start = json.dumps({"event": kind}).encode()[:-1]
        with (self.path / EVENTS).open("rb") as lines:
            for line in lines:
                if line.startswith(start):
                    with suppress(ValueError):  # a line torn by a power cut
                        yield json.loads(line)

    def events_bytes(self) -> int:
        with self.writing():
            self._events.flush()
        return os.fstat(self._events.fileno()).st_size

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        with self.writing():
            os.fsync(self._events.fileno())
            write_checkpoint(self.path / CHECKPOINT, checkpoint, keep_old_as=self.path / PREVIOUS)

    def save_frozen(self, frozen: Tensors) -> None:
        """Frozen weights are written once, not with every checkpoint."""
        with self.writing():
            write_checkpoint(self.path / FROZEN, Checkpoint("", frozen))

    def save_preparation(self, preparation: Preparation) -> None:
        with self.writing():
            write_checkpoint(self.path / PREPARATION, Checkpoint(preparation.model_dump_json(), {}))

    def load_preparation(self) -> Preparation:
        return Preparation.model_validate_json(self._load_fixed(PREPARATION).state)

    def load_frozen(self) -> Tensors:
        return self._load_fixed(FROZEN).tensors

    def _load_fixed(self, name: str) -> Checkpoint:
        if saved := read_checkpoint(self.path / name):
            return saved
        raise FedcoreError(f"{self.path / name} is missing or damaged. Restore it from a backup.")

    def roll_back(self) -> Checkpoint | None:
        """Return to the newest sound checkpoint, dropping the events after it. None for a new run."""
        if not self.resumable:
            self._events.truncate(0)
            return None
        newest = self.path / CHECKPOINT
        sound = read_checkpoint(newest)
        checkpoint = sound or read_checkpoint(self.path / PREVIOUS)
        if checkpoint is None:
            raise FedcoreError(
                f"Every checkpoint in {self.path} is damaged. "
                "Restore the folder from a backup, or start afresh with another --out."
            )
        self._events.truncate(min(checkpoint.events_bytes, self.events_bytes()))
        for draft in self.path.glob(".tmp??????"):  # safetensors' own, left by a crash
            draft.unlink()
        if not sound and newest.exists():
            newest.replace(newest.with_suffix(".damaged"))  # or the next save would keep it as the spare
            self.log({"event": "warning", "text": f"{newest} is damaged. Using the one before it."})
        return checkpoint

    def save_model(self, state: Tensors, preparation: Preparation | None) -> None:
        with self.writing():
            write_model(self.path / MODEL, state, self._job.model, preparation)

    def save_site_model(self, site: str, state: Tensors, spec: str, preparation: Preparation) -> None:
        """A simulated site has no folder of its own."""
        with self.writing():
            (folder := self.path / f"site-{site}").mkdir(exist_ok=True)
            write_model(folder / MODEL, state, spec, preparation)

    def save_explanation(self, explanation: dict[str, Any]) -> None:
        with self.writing():
            write_atomically(self.path / EXPLANATION, json.dumps(explanation) + "\n")

    def save_file(self, name: str, content: bytes) -> None:
        """One that the run wrote on another machine."""
        with self.writing():
            (self.path / name).parent.mkdir(exist_ok=True)
            with replacing(self.path / name) as draft:
                draft.write_bytes(content)

    def save_tensors(self, name: str, tensors: Tensors) -> None:
        """Once: the name stands for the content."""
        if not (path := self.path / name).exists():
            with self.writing():
                path.parent.mkdir(mode=0o700, exist_ok=True)
                with replacing(path, mode=0o600) as draft:
                    save_file({key: tensor.clone() for key, tensor in tensors.items()}, draft)

    def drop_checkpoints(self) -> None:
        for name in (CHECKPOINT, PREVIOUS):
            (self.path / name).unlink(missing_ok=True)

    def save_summary(self, summary: dict[str, Any]) -> None:
        """This marks the run as finished."""
        with self.writing():
            write_atomically(self.path / SUMMARY, json.dumps(summary, indent=2) + "\n")

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            cause = getattr(error, "strerror", None) or error
            raise FedcoreError(
                f"Cannot write in {self.path}: {cause}. Make room on that disk, then run the same "
                "command: it goes on from the last saved round."
            ) from None
