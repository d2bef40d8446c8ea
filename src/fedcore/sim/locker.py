"""Where simulated sites keep their states: in memory while they are few, and then on disk."""

import pickle
import sqlite3
from functools import cached_property

from torch import Tensor
from torch.utils._pytree import tree_leaves

from fedcore.client.memory import Memory, State
from fedcore.errors import FedcoreError

MEMORY_BYTES = 2**28
ENTRY_BYTES = 512  # what even an empty tensor costs
CHUNK_BYTES = 2**28  # SQLite takes up to 1 GB in one value


class Locker:
    """Those that came first stay in memory. Sites take turns, so the longest unused is wanted next."""

    def __init__(self) -> None:
        self._held: dict[str, tuple[State, int]] = {}
        self._bytes = 0

    @cached_property
    def _disk(self) -> sqlite3.Connection:
        """A database without a name is a temporary file that goes with the process, however that ends."""
        disk = sqlite3.connect("", isolation_level=None)
        disk.executescript(
            "PRAGMA page_size = 65536; PRAGMA journal_mode = OFF; PRAGMA secure_delete = OFF;"
            "CREATE TABLE chunks (key TEXT, start INTEGER, data BLOB, PRIMARY KEY (key, start))"
        )
        return disk

    def put(self, key: str, state: State) -> None:
        size = sum(
            ENTRY_BYTES + (leaf.nbytes if isinstance(leaf, Tensor) else 0) for leaf in tree_leaves(state)
        )
        if self._bytes + size <= MEMORY_BYTES:
            self._held[key], self._bytes = (state, size), self._bytes + size
            return
        data = memoryview(pickle.dumps(state))
        chunks = [
            (key, start, data[start : start + CHUNK_BYTES]) for start in range(0, len(data), CHUNK_BYTES)
        ]
        try:
            self._disk.executemany("INSERT INTO chunks VALUES (?, ?, ?)", chunks)
        except sqlite3.OperationalError as error:
            raise FedcoreError(
                f"The clients' states do not fit on the disk for temporary files ({error}). "
                "Set TMPDIR to a folder with more room."
            ) from None

    def get(self, key: str) -> State:
        if key in self._held:
            return self._held[key][0]
        chunks = self._disk.execute("SELECT data FROM chunks WHERE key = ? ORDER BY start", (key,))
        state: State = pickle.loads(b"".join(data for (data,) in chunks))
        return state

    def drop(self, key: str) -> None:
        if key in self._held:
            self._bytes -= self._held.pop(key)[1]
        else:
            self._disk.execute("DELETE FROM chunks WHERE key = ?", (key,))

    def close(self) -> None:
        if "_disk" in vars(self):
            self._disk.close()


class LockerMemory(Memory):
    """For a simulated site. Task ids are unique in a run, so one name serves all sites."""

    def __init__(self, locker: Locker, name: str) -> None:
        super().__init__()
        self._locker, self._name = locker, name

    def _read(self, task: int) -> State:
        return self._locker.get(f"{self._name}-{task}")

    def _write(self, task: int, state: State) -> None:
        self._locker.put(f"{self._name}-{task}", state)

    def _drop(self, task: int) -> None:
        self._locker.drop(f"{self._name}-{task}")
