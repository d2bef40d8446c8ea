"""The ledger's lines, and what is signed in them."""

import base64
import hashlib
from collections.abc import Mapping
from typing import Any

import orjson

from fedcore.identity.signing import is_signed, statement
from fedcore.layout import Tensors, sha256
from fedcore.messages import Reply

FORMAT = 1
WITNESS = "witness.jsonl"
KEPT = "updates"

Entry = dict[str, Any]


def line_of(entry: Mapping[str, Any]) -> bytes:
    return orjson.dumps(entry, default=lambda number: number.item())  # a rule may give NumPy's or torch's


def hash_of(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()


def as_text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def as_bytes(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def sealed(seal: Mapping[str, Any]) -> bytes:
    """What the server signs. It holds the hash of the line before, and so of all before."""
    return statement("seal", {key: value for key, value in seal.items() if key != "signature"})


def is_sealed_by(seal: Mapping[str, Any], certificate: bytes) -> bool:
    return is_signed(certificate, sealed(seal), as_bytes(seal["signature"]))


def claim_of(run: str, site: str, head: bytes, reply: Reply, tensors: Tensors) -> Entry:
    """What a site signs. `head` is the seal of the model that it trained from."""
    return {
        "run": run,
        "site": site,
        "task": reply.task,
        "head": hash_of(head),
        "sha256": sha256(tensors),
        "examples": reply.examples,
        "work": reply.work,
        "withheld": reply.withheld,
        "metrics": reply.finite_metrics(),
    }


def claimed(claim: Mapping[str, Any]) -> bytes:
    return statement("update", claim)
