"""What a site has spent. It is on disk before anything is released, and a restart goes on from it."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from filelock import FileLock

from fedcore.errors import BadData, FedcoreError
from fedcore.files import write_atomically
from fedcore.privacy.promises import SHARES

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

    def close(self) -> None:
        """No later run may take this account over."""
        with self._changing():
            self.account["closed"] = True

    @contextmanager
    def _changing(self) -> Iterator[None]:
        yield


class Terms(NamedTuple):
    """What an account is opened for."""

    epsilon: float
    delta: float
    job: str  # a digest of the settings that decide the noise
    rows: int  # the site's true count


class SiteBudget(Budget):
    """One file holds all the site's runs, since their epsilons add up."""

    def __init__(self, path: Path, run: str, terms: Terms, most: float | None = None) -> None:
        """Raises BadData if the run would pass `most`, now or when it comes to spend."""
        super().__init__()
        # A server that changes the job in mid-run gets no more out of the site than one that starts anew.
        self.path, self._run, self._most = path, f"{run}-{terms.job}", most or math.inf
        runs = self._read()
        # A server that is stopped before training comes back as another run, which takes the account over.
        unused = (name for name, own in runs.items() if _can_take_over(own, terms))
        self._former = self._run if self._run in runs else next(unused, self._run)
        self.is_new = self._run not in runs
        self.account = runs.pop(self._former, self.account) | {"job": terms.job}
        self.account = terms._asdict() | self.account
        if not _is_near(self.account["rows"], terms.rows):
            raise BadData(
                f"This site has {terms.rows:,} rows, and joined the run with {self.account['rows']:,}. Its "
                "budget covers only one count. Join with the former data, or start the server anew.",
                "its data has changed since it joined",
            )
        self._check(runs)

    def _check(self, others: dict[str, Account]) -> None:
        spent, epsilon = sum(map(_spent, others.values())), self.account["epsilon"]
        if spent + epsilon > self._most:
            raise BadData(
                f"Other runs have spent an epsilon of {spent:g}, so this job's {epsilon:g} would pass the "
                f"maximum of {self._most:g}. Raise that; or if the rows are all new, move {self.path} away.",
                "its privacy budget has gone on other runs",
            )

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
                if self._run in runs:
                    self.account = runs.pop(self._run)
                elif self._former in runs and not runs[self._former]["turns"]:
                    del runs[self._former]
                self._check(runs)  # another process may have begun a run in the meantime
                yield
                saved = {"format": FORMAT, "runs": runs | {self._run: self.account}}
                write_atomically(self.path, json.dumps(saved) + "\n", mode=0o600)
        except OSError as error:
            raise FedcoreError(f"Cannot write {self.path}: {error.strerror}. Choose another --out.") from None

    def open(self) -> None:
        """Put the account on disk under this run's name."""
        with self._changing():
            pass


def _spent(account: Account) -> float:
    share = 1 if account["turns"] else sum(SHARES.get(name, 0) for name in account["told"])
    return float(min(1, share) * account["epsilon"])


def _is_near(rows: int, others: int) -> bool:
    return max(rows, others) <= 1.5 * min(rows, others)


def _can_take_over(account: Account, terms: Terms) -> bool:
    """What it has told is then told the same way again, and so costs nothing more."""
    is_unused = not (account["turns"] or account.get("closed") or "scores" in account["told"])
    is_alike = account["job"] == terms.job or account["told"].keys() <= {"split", "rows"}
    return (
        is_unused
        and is_alike
        and (account["epsilon"], account["delta"], account["rows"]) == (*terms[:2], terms.rows)
    )
