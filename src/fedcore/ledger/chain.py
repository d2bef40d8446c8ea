"""Writing the ledger. Lines are only ever added, also after a crash."""

import os
from pathlib import Path
from typing import Any

from fedcore.identity.signing import Identity
from fedcore.ledger.entries import as_text, hash_of, line_of, sealed
from fedcore.messages import Head


class Chain:
    def __init__(self, path: Path, identity: Identity, *, is_durable: bool) -> None:
        self._identity, self._is_durable = identity, is_durable
        self.length, self._previous, whole = 0, "", 0
        self._file = path.open("a+b")
        self._file.seek(0)
        for line in self._file:
            if line.endswith(b"\n"):
                self.length, self._previous, whole = self.length + 1, hash_of(line[:-1]), whole + len(line)
        self._file.truncate(whole)  # a torn line was never sealed

    def add(self, kind: str, **fields: Any) -> None:
        self._append(self._next(kind, fields))

    def seal(self, **fields: Any) -> Head:
        """It is durable before any site sees it, or a crash would look like a second history."""
        seal = self._next("seal", fields)
        line = self._append(seal | {"signature": as_text(self._identity.sign(sealed(seal)))})
        self._file.flush()
        if self._is_durable:
            os.fsync(self._file.fileno())
        return Head(line, self._identity.der)

    def close(self) -> None:
        self._file.close()

    def _next(self, kind: str, fields: dict[str, Any]) -> dict[str, Any]:
        return {"number": self.length + 1, "previous": self._previous, "kind": kind, **fields}

    def _append(self, entry: dict[str, Any]) -> bytes:
        self._file.write((line := line_of(entry)) + b"\n")
        self.length, self._previous = self.length + 1, hash_of(line)
        return line
