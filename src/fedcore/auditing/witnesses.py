"""Holding a ledger against what its sites were shown."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from fedcore.auditing.history import History, Tampered
from fedcore.errors import Refused
from fedcore.ledger.entries import FORMAT, WITNESS, as_bytes, hash_of, is_sealed_by


class Testimony(NamedTuple):
    site: str
    seals: int
    unrecorded: int  # updates that it sent, and of which the ledger says nothing


def witnesses_in(path: Path) -> list[Path]:
    """A file, a site's folder, or a folder of those."""
    return [path] if path.is_file() else sorted([*path.glob(WITNESS), *path.glob(f"site-*/{WITNESS}")])


def _lines(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as lines:
        for line in lines:
            with suppress(ValueError):  # torn by a crash
                yield orjson.loads(line.removeprefix(b"\xef\xbb\xbf"))


def hear(path: Path, history: History) -> Testimony | None:
    """None if it is about another run. Raises Tampered."""
    site, signer, seals, sent = None, b"", set(), 0
    try:
        for line in _lines(path):
            if "format" in line:
                if line["format"] > FORMAT:
                    raise Refused(f"{path} was written by a newer fedcore. Upgrade to read it.")
                if line["run"] != history.opened["run"]:
                    return None
                site, signer = str(line["site"]), as_bytes(line["server"])
            elif "seal" in line and site:
                seals.add(digest := hash_of(line["seal"].encode()))
                if digest not in history.seals:
                    raise Tampered(_describe(orjson.loads(line["seal"]), site, signer, history))
            sent += "sent" in line
    except (ValueError, KeyError, TypeError, AttributeError):
        site = None
    if site is None:
        raise Refused(f"{path} is not a site's {WITNESS}, or is damaged. Copy it again unchanged.")
    recorded = sum(history.counts[kind, site] for kind in ("update", "late", "rejected"))
    return Testimony(site, len(seals), max(0, sent - recorded))


def _describe(seal: dict[str, Any], site: str, signer: bytes, history: History) -> str:
    shown = f"Site {site} holds a seal of version {seal['version']}, as entry {seal['number']:,}"
    if signer not in history.signers or not is_sealed_by(seal, signer):
        return f"{shown}, which this ledger's server did not sign. The ledger or that witness is forged."
    if seal["number"] > history.length:
        return f"{shown}, and the ledger ends at {history.length:,}. It was cut short, or is an old copy."
    return f"{shown}, where the ledger has another. The server has signed two different histories."
