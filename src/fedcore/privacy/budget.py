"""What a site has spent. It is on disk before anything is released, and a restart goes on from it."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from fedcore.errors import FedcoreError
from fedcore.files import write_atomically

FORMAT = 1

T = TypeVar("T")
Account = dict[str, Any]


class Budget:
    """For one run. This one is in memory, for a simulated site."""

    def __init__(self) -> None:
        self.account: Account = {"turns": 0, "told": {}}

    def spend_turn(self, most: int) -> bool:
        """False if none is left."""
        with self._changing():
            if self.account["turns"] >= most:
                return False
            self.account["turns"] += 1
        return True

    def once(self, name: str, release: Callable[[], T]) -> T:
        """Fresh noise on one figure would average out, so it is told the same way every time."""
        if name not in self.account["told"]:
            with self._changing():
                self.account["told"].setdefault(name, release())
        told: T = self.account["told"][name]
        return told

    @contextmanager
    def _changing(self) -> Iterator[None]:
        yield


class SiteBudget(Budget):
    """One file holds all the site's runs, since their epsilons add up."""

    def __init__(self, path: Path, run: str, epsilon: float, delta: float) -> None:
        super().__init__()
        self.path, self._run = path, run
        runs = self._read()
        # A server that is stopped before it begins comes back as another run, which takes the account over.
        unused = (name for name, own in runs.items() if _is_unused(own, epsilon, delta))
        self._former = run if run in runs else next(unused, run)
        self.account = runs.pop(self._former, self.account | {"epsilon": epsilon, "delta": delta})
        self.spent_elsewhere: float = sum(account["epsilon"] for account in runs.values())

    def _read(self) -> dict[str, Account]:
        if not self.path.exists():
            return {}
        try:
            saved = json.loads(self.path.read_bytes())
            if saved["format"] > FORMAT:
                raise FedcoreError(f"{self.path} was written by a newer fedcore. Upgrade to go on.")
            return dict(saved["runs"])
        except (OSError, ValueError, KeyError, TypeError):
            raise FedcoreError(
                f"{self.path} is damaged or unreadable. Restore it: it says what privacy this site has spent."
            ) from None

    @contextmanager
    def _changing(self) -> Iterator[None]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_name(f".{self.path.name}.lock")):
                runs = self._read()
                self.account = runs[self._run] = runs.get(self._run) or runs.pop(self._former, self.account)
                yield
                write_atomically(self.path, json.dumps({"format": FORMAT, "runs": runs}) + "\n", mode=0o600)
        except OSError as error:
            raise FedcoreError(f"Cannot write {self.path}: {error.strerror}. Choose another --out.") from None


def _is_unused(account: Account, epsilon: float, delta: float) -> bool:
    """It has told only its count of rows, which is then told the same way again."""
    is_alike = (account["epsilon"], account["delta"], account["turns"]) == (epsilon, delta, 0)
    return is_alike and account["told"].keys() <= {"split", "rows"}
