"""Matching rows by a keyed hash of their identifiers. The parties have the key, and the server compares."""

import hashlib
import itertools
import logging
import re
from collections import Counter
from collections.abc import Mapping
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from fedcore.errors import BadData, Refused
from fedcore.tables import Table
from fedcore.tables.column import Indices
from fedcore.tables.spelling import quoted
from fedcore.text import listing, plural

logger = logging.getLogger(__name__)

TOKEN = np.dtype("S16")
MOST_ROWS = 10_000_000
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([ ,.'])\d{3}(\1\d{3})*")  # as a spreadsheet shows a large number


class Keys:
    """A party's half. Stray spaces, letter case, leading zeros and grouped digits do not count."""

    def __init__(self, table: Table, name: str) -> None:
        if len(table) > MOST_ROWS:
            raise BadData(f"{table.source} has over {MOST_ROWS:,} rows, which is the limit. Take a sample.")
        codes, keys, spellings = (column := table[name]).levels()
        self._keys = [re.sub(r"\D", "", key) if _THOUSANDS.fullmatch(key) else key for key in keys]
        counts = np.bincount(codes[codes >= 0], minlength=1)
        if not counts.any():
            problem = f"key column {quoted(column.name)} is empty"
            raise BadData(f"In {table.source}, the {problem}. Choose another --key.", f"its {problem}")
        if self._keys != keys:
            alike = Counter(self._keys)
            counts *= [alike[key] for key in self._keys]
        if repeated := [spellings[code] for code in np.flatnonzero(counts > 1)]:
            problem = f"key column {quoted(column.name)} has {plural(len(repeated), 'value')} more than once"
            raise BadData(
                f"In {table.source}, the {problem}: {listing(map(quoted, repeated), most=3)}. "
                "Keep one row for each, or choose another --key.",
                f"its {problem}",
            )
        if blank := int((codes < 0).sum()):
            logger.warning("%s: left out %s with no key.", table.source, plural(blank, "row"))
        self._rows = np.argsort(codes)[blank:]  # of each key

    def tokens(self, secret: bytes) -> bytes:
        """Sorted, so that the file's order does not show."""
        hashes = (hashlib.blake2s(key.encode(), key=secret, digest_size=TOKEN.itemsize) for key in self._keys)
        tokens = np.frombuffer(b"".join(own.digest() for own in hashes), TOKEN)
        self._order = tokens.argsort()
        return tokens[self._order].tobytes()

    def matched(self, flags: bytes) -> tuple[Indices, str]:
        """The rows that all parties have, in the order of their keys; and a digest of those keys."""
        is_shared = np.unpackbits(np.frombuffer(flags, np.uint8), count=len(self._order)).view(bool)
        shared = sorted(self._order[is_shared].tolist(), key=self._keys.__getitem__)
        digest = hashlib.sha256("\n".join(map(self._keys.__getitem__, shared)).encode()).hexdigest()
        return self._rows[shared], digest


def intersect(sent: Mapping[str, bytes], fewest: int) -> tuple[dict[str, bytes], int]:
    """The server's half: a flag for each of a party's tokens, and how many all have."""
    tokens = {party: np.frombuffer(data, TOKEN, len(data) // TOKEN.itemsize) for party, data in sent.items()}
    shared = reduce(_both, tokens.values())
    if len(shared) < fewest:
        pairs = itertools.islice(itertools.combinations(tokens, 2), 10)
        counts = "; ".join(f"{a} and {b} share {len(_both(tokens[a], tokens[b])):,}" for a, b in pairs)
        problem = (
            f"only {plural(len(shared), 'key')} in common, and need {fewest}"
            if len(shared)
            else "no key in common"
        )
        raise Refused(
            f"The parties have {problem} ({counts or 'there is one party'}). "
            "Check that each --key names the same identifier, written in the same way."
        )
    return {party: np.packbits(_among(own, shared)).tobytes() for party, own in tokens.items()}, len(shared)


def _among(tokens: NDArray[np.bytes_], others: NDArray[np.bytes_]) -> NDArray[np.bool_]:
    found: NDArray[np.bool_] = others.searchsorted(tokens, "right") > others.searchsorted(tokens)
    return found


def _both(tokens: NDArray[np.bytes_], others: NDArray[np.bytes_]) -> NDArray[np.bytes_]:
    return tokens[_among(tokens, others)]
