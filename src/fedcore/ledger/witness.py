"""A site's part in the ledger: it checks and keeps each seal that it is shown, and signs its updates."""

from pathlib import Path
from typing import Any

import orjson

from fedcore.errors import FedcoreError
from fedcore.identity.signing import Identity
from fedcore.layout import Tensors, sha256
from fedcore.ledger.entries import FORMAT, as_text, claim_of, claimed, is_sealed_by, line_of
from fedcore.messages import Reply, Task


class Witness:
    def __init__(self, run: str, identity: Identity, path: Path | None) -> None:
        """A simulated site keeps nothing."""
        self._run, self._identity, self._path = run, identity, path
        self._trained_from = self._signer = b""

    def see(self, task: Task, weights: Tensors) -> None:
        if task.head is None or not self._is_sound(*task.head, task.version, weights):
            raise FedcoreError(
                "The server sent a model that it has not sealed in its ledger, so this site has left. "
                "Tell the other sites, and run `fedcore audit`."
            )
        line, signer = task.head
        if task.kind == "train":
            self._trained_from = line
        if signer != self._signer:
            self._signer = signer
            self._keep(format=FORMAT, run=self._run, site=self._identity.name, server=as_text(signer))
        self._keep(seal=line.decode())

    def _is_sound(self, line: bytes, signer: bytes, version: int, weights: Tensors) -> bool:
        try:
            seal = orjson.loads(line)
            is_this = (seal["run"], seal["version"], seal["model"]) == (self._run, version, sha256(weights))
            return is_this and is_sealed_by(seal, signer)
        except (ValueError, KeyError, TypeError):
            return False

    def signed(self, reply: Reply, tensors: Tensors) -> Reply:
        claim = claim_of(self._run, self._identity.name, self._trained_from, reply, tensors)
        if tensors:
            self._keep(sent=reply.task)
        return reply.model_copy(update={"signature": self._identity.sign(claimed(claim))})

    def _keep(self, **fields: Any) -> None:
        if not self._path:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:  # the line break comes first, and so ends a torn line
                file.write(b"\n" * bool(file.tell()) + line_of(fields))
        except OSError as error:
            raise FedcoreError(
                f"Cannot write {self._path}: {error.strerror}. Choose another --out."
            ) from None
