"""What goes into a run's ledger, and when."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fedcore.errors import BadUpdate, FedcoreError
from fedcore.identity.signing import Identity, der
from fedcore.job import Job
from fedcore.layout import Tensors, sha256
from fedcore.ledger.chain import Chain
from fedcore.ledger.entries import FORMAT, KEPT, Entry, as_text, claim_of, claimed
from fedcore.messages import Head, Reply, Task
from fedcore.programs.global_model import GlobalModel
from fedcore.runs.claim import LEDGER
from fedcore.runs.folder import RunFolder

COPIED = frozenset({"refused", "left", "rejected", "late", "quarantined", "released"})
TERMS = {"version", "round", "rate", "work", "kept"}


class Books:
    def __init__(
        self, job: Job, folder: RunFolder, identity: Identity, run: str, certificates: Mapping[str, bytes]
    ) -> None:
        """`certificates` is always up to date."""
        self._job, self._folder, self._identity, self._run = job, folder, identity, run
        self._certificates = certificates
        self._chain: Chain | None = None
        self.head: Head | None = None

    def open(self, model: GlobalModel, classes: int, *, resumed: bool, is_simulated: bool) -> None:
        path = self._folder.path / LEDGER
        if resumed and not path.exists():
            raise FedcoreError(f"{path} is missing, and the run cannot go on without it. Restore it.")
        with self._folder.writing():
            if not resumed:  # what a start that failed has left was never shown to anyone
                path.unlink(missing_ok=True)
            self._chain = Chain(path, self._identity, is_durable=not is_simulated)
        if resumed:
            self.add("resumed", version=model.version, server=as_text(self._identity.der))
        else:
            self.add(
                "opened",
                format=FORMAT,
                run=self._run,
                job=self._job.model_dump(mode="json"),
                entries=list(map(tuple, model.layout.entries)),
                classes=classes,
                server=as_text(self._identity.der),
                authority=[as_text(der(issuer)) for issuer in self._identity.authority.issuers],
                simulated=is_simulated,
            )
        for site in sorted(self._certificates):
            self.note("joined", {"site": site})
        self.seal(model)

    def close(self) -> None:
        if self._chain:
            with suppress(OSError):  # a full disk has been reported already
                self._chain.close()
            self._chain = None

    def add(self, kind: str, **fields: Any) -> None:
        if self._chain:
            with self._folder.writing():
                self._chain.add(kind, **fields)

    def note(self, event: str, fields: Mapping[str, Any]) -> None:
        if event == "joined":
            self.add(event, site=fields["site"], certificate=as_text(self._certificates[fields["site"]]))
        elif event in COPIED:
            self.add(event, **{key: fields[key] for key in ("site", "reason", "until") if key in fields})

    def verified(self, site: str, task: Task, reply: Reply, tensors: Tensors) -> Entry:
        """The start of an update's entry. `task` is the one that trained it. Raises BadUpdate."""
        assert task.head
        claim = claim_of(self._run, site, task.head.line, reply, tensors)
        try:
            self._identity.authority.verify_site(
                site, self._certificates[site], claimed(claim), reply.signature
            )
        except BadUpdate as error:
            raise BadUpdate(f"the ledger cannot take it: {error}") from None
        self._keep(claim["sha256"], tensors)
        return {
            "claim": claim,
            "signature": as_text(reply.signature),
            "terms": task.model_dump(include=TERMS),
        }

    def seal(self, model: GlobalModel, **fields: Any) -> None:
        assert self._chain
        self._keep(digest := sha256(model.segments), model.segments)
        with self._folder.writing():
            self.head = self._chain.seal(run=self._run, version=model.version, model=digest, **fields)

    def finish(self, model: GlobalModel, file_sha256: str) -> None:
        """Nothing follows the last seal."""
        self.seal(model, file=file_sha256)
        self.close()

    def _keep(self, digest: str, tensors: Tensors) -> None:
        if self._job.keep_updates and tensors:
            self._folder.save_tensors(f"{KEPT}/{digest}.safetensors", tensors)
