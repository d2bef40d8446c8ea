"""Under central privacy: what the server has released, which no crash or rollback takes back."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from fedcore.errors import FedcoreError, Refused
from fedcore.files import write_atomically
from fedcore.privacy.accounting import epsilon_of
from fedcore.privacy.central import NoisyMean
from fedcore.runs.claim import BUDGET
from fedcore.runs.folder import RunFolder

FORMAT = 1
EVERYONE = ""  # a secret cohort's release is charged to all


class Spending:
    def __init__(self, rule: NoisyMean, folder: RunFolder, *, resumed: bool, is_simulated: bool) -> None:
        self._scheme, self._delta, self._folder = rule.scheme, rule.promise.delta, folder
        self._path = None if is_simulated else folder.path / BUDGET
        self._charges: Counter[str] = Counter()
        self._terms = {
            "format": FORMAT,
            "sampling": self._scheme.sampling,
            "multiplier": self._scheme.multiplier,
        }
        if resumed:
            self._read()

    def begin(self) -> None:
        if self._path:
            with self._folder.writing():
                write_atomically(self._path, json.dumps(self._terms))

    def _read(self) -> None:
        assert self._path
        try:
            first, *lines = self._path.read_bytes().split(b"\n")
            terms = json.loads(first)
        except (OSError, ValueError):
            raise FedcoreError(
                f"{self._path} is missing or damaged. Restore it: it says what privacy the run has spent."
            ) from None
        if terms["format"] > FORMAT:
            raise FedcoreError(f"{self._path} was written by a newer fedcore. Upgrade to go on.")
        if (
            terms["sampling"] != self._scheme.sampling
            or terms["multiplier"] < 0.9999 * self._scheme.multiplier
        ):
            raise Refused("A change of --deadline or --quorum would change this run's accounting. Undo it.")
        for line in lines:
            with suppress(ValueError):  # torn by a crash, so its model never went out
                self._charges.update(json.loads(line))

    def charge(self, sites: Sequence[str]) -> list[str]:
        """Call before the model goes anywhere. Returns the sites that can take no further part."""
        self._charges.update(charged := [EVERYONE] if self._scheme.sampling else sites)
        if self._path:
            with self._folder.writing(), self._path.open("a", encoding="utf-8") as file:
                file.write("\n" + json.dumps(charged))
                file.flush()
                os.fsync(file.fileno())
        return [site for site in sites if self._charges[site] >= self._scheme.releases]

    @property
    def retired(self) -> list[str]:
        return [site for site, count in self._charges.items() if site and count >= self._scheme.releases]

    @property
    def is_over(self) -> bool:
        return self._charges[EVERYONE] >= self._scheme.releases

    @property
    def epsilon(self) -> float:
        return epsilon_of(self._scheme.rdp(max(self._charges.values(), default=0)), self._delta)
