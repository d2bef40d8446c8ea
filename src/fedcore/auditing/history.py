"""Reading a ledger line by line, and checking all that needs no arithmetic."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import orjson
from cryptography import x509
from pydantic import TypeAdapter

from fedcore.errors import BadUpdate, FedcoreError, Refused
from fedcore.identity.signing import Authority, may_serve
from fedcore.layout import Layout
from fedcore.ledger.entries import FORMAT, Entry, as_bytes, claimed, hash_of, is_sealed_by
from fedcore.messages import Entry as Item


class Tampered(FedcoreError):
    """The record does not hold up."""


class Trust(NamedTuple):
    authority: Authority
    servers: Sequence[x509.Certificate] = ()  # known as they are, since another may have issued them


def entries_in(path: Path) -> Iterator[tuple[Entry, str]]:
    """Each with its hash. A last line that has no end is still being written, or was torn by a crash."""
    previous = ""
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if not line.endswith(b"\n"):
                return
            try:
                entry = orjson.loads(line)
                own, before = entry["number"], entry["previous"]
            except (ValueError, KeyError, TypeError):
                raise Tampered(f"Line {number:,} of the ledger is not an entry.") from None
            if own != number:
                raise Tampered(f"Entry {number:,} is missing or out of order: another stands in its place.")
            if before != previous:
                raise Tampered(f"Entry {number - 1:,} was altered: the next does not hold its hash.")
            yield entry, (previous := hash_of(line.rstrip(b"\r\n")))


class History:
    def __init__(self, path: Path, trust: Trust | None) -> None:
        """Without `trust`, the ledger's own word is taken for who the authority is. Raises Tampered."""
        self.opened: Entry = {}
        self.seals: dict[str, Entry] = {}  # by hash
        self.last_seal: Entry = {}
        self.returns: set[int] = set()  # the versions that the server went back to after a crash
        self.counts: Counter[tuple[str, str]] = Counter()  # by kind and site
        self.signers: set[bytes] = set()
        self.length, self._trust, self._version = 0, trust, 0
        self._certificates: dict[str, bytes] = {}
        self._tasks: set[tuple[str, int]] = set()
        self._window: set[str] = set()
        self._has_ended = False
        self.signed_rows: dict[str, set[int]] = defaultdict(set)
        self.counted_rows: dict[str, set[int]] = defaultdict(set)  # by a rule that weighs all members
        for entry, digest in entries_in(path):
            self.length += 1
            try:
                self._check(entry, digest)
            except BadUpdate as error:
                raise Tampered(f"Entry {self.length:,} cannot be trusted: {error}.") from None
            except (ValueError, KeyError, TypeError, AttributeError):
                raise Tampered(f"Entry {self.length:,} is malformed.") from None
        if not self.last_seal:
            raise Tampered("The ledger has no seal, so it has been cut short.")

    def _check(self, entry: Entry, digest: str) -> None:
        kind = entry["kind"]
        if (kind == "opened") != (self.length == 1):
            raise BadUpdate("a ledger is opened once, in its first line")
        if self._has_ended and kind in ("update", "aggregated"):
            raise BadUpdate("it comes after the run's last seal")
        if kind == "opened":
            self._open(entry)
        if kind in ("opened", "resumed"):
            self._take_signer(entry)
        elif kind == "joined":
            self._certificates[entry["site"]] = as_bytes(entry["certificate"])
        elif kind == "members":
            for site, rows in entry["rows"].items():
                self.counted_rows[site].add(rows)
        elif kind == "update":
            self._check_update(entry)
        elif kind == "aggregated":
            if entry["shares"].keys() != self._window or not self._window:
                raise BadUpdate("it aggregates other sites than those whose updates come before it")
            self._version += 1
        elif kind == "seal":
            if entry["run"] != self.opened["run"] or not is_sealed_by(entry, self._signer):
                raise BadUpdate("its signature is not the server's, so it or an earlier entry is forged")
            if entry["version"] != self._version:
                raise BadUpdate("it seals a version that no aggregation made")
            self._check_one_model_for(entry)
            if self._has_ended and entry["model"] != self.last_seal["model"]:
                raise BadUpdate("it seals another model after the run's last")
            self._has_ended |= "file" in entry
            self.seals[digest] = self.last_seal = entry
        if kind in ("aggregated", "unchanged", "resumed"):
            self._window = set()
        self.counts[kind, entry["claim"]["site"] if kind == "update" else entry.get("site", "")] += 1

    def _open(self, entry: Entry) -> None:
        if entry["format"] > FORMAT:
            raise Refused("This ledger was written by a newer fedcore. Upgrade to audit it.")
        self.opened, self._models = entry, dict[int, str]()
        self.layout = Layout(TypeAdapter(list[Item]).validate_python(entry["entries"]))
        own = [x509.load_der_x509_certificate(as_bytes(text)) for text in entry["authority"]]
        self.authority = self._trust.authority if self._trust else Authority(own)

    def _take_signer(self, entry: Entry) -> None:
        self._signer = as_bytes(entry["server"])
        self.signers.add(self._signer)
        certificate = x509.load_der_x509_certificate(self._signer)
        is_issued = self.authority.has_issued(certificate) and may_serve(certificate)
        if self._trust and not (is_issued or certificate in self._trust.servers):
            raise BadUpdate("its server's certificate is not from the authority in --certs")
        if entry["kind"] == "resumed":
            if entry["version"] not in self._models:
                raise BadUpdate("it goes back to a version that was never sealed")
            self._version = entry["version"]
            self._models = {version: own for version, own in self._models.items() if version <= self._version}
            self.returns.add(self._version)

    def _check_one_model_for(self, seal: Entry) -> None:
        if self._models.setdefault(seal["version"], seal["model"]) != seal["model"]:
            raise BadUpdate(f"it seals a second model as version {seal['version']}")

    def _check_update(self, entry: Entry) -> None:
        claim = entry["claim"]
        if (site := claim["site"]) not in self._certificates:
            raise BadUpdate(f"it is an update of site {site}, which was never admitted")
        self.authority.verify_site(
            site, self._certificates[site], claimed(claim), as_bytes(entry["signature"])
        )
        start = self.seals.get(claim["head"])
        if claim["run"] != self.opened["run"] or not start or start["version"] != entry["terms"]["version"]:
            raise BadUpdate(f"site {site} signed it for another history than this one")
        if (site, claim["task"]) in self._tasks or site in self._window:
            raise BadUpdate(f"it counts an update of site {site} twice")
        self._tasks.add((site, claim["task"]))
        self._window.add(site)
        self.signed_rows[site].add(claim["examples"])
