"""A site's own state across its restarts and the server's.

State is filed under the task that produced it. The server says which task last counted, so the state of
a rejected, late or rolled-back task is never built on.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from fedcore.errors import FedcoreError
from fedcore.files import replacing
from fedcore.messages import Task

FORMAT = 1

State = dict[str, Any]


class Memory(ABC):
    def __init__(self, filed: Iterable[int] = ()) -> None:
        self._filed = set(filed)

    def recall(self, task: Task) -> State:
        """The state to start `task` from. Drops whatever no crash could bring back."""
        if task.kind != "validate":  # which may come while an update waits to be counted
            for stale in self._filed - set(task.lineage):
                self._drop(stale)
                self._filed.remove(stale)
        return self._read(task.lineage[0]) if task.lineage and task.lineage[0] in self._filed else {}

    def file(self, task: Task, state: State) -> None:
        """Call before replying, so that whatever the server counts is kept here."""
        if state:
            self._write(task.id, state)
            self._filed.add(task.id)

    @abstractmethod
    def _read(self, task: int) -> State: ...

    @abstractmethod
    def _write(self, task: int, state: State) -> None: ...

    @abstractmethod
    def _drop(self, task: int) -> None: ...


class SiteMemory(Memory):
    def __init__(self, folder: Path, name: str = "state") -> None:
        super().__init__(int(path.stem.removeprefix(f"{name}-")) for path in folder.glob(f"{name}-[0-9]*.pt"))
        self._folder, self._name = folder, name

    def _read(self, task: int) -> State:
        path = self._path(task)
        try:
            saved = torch.load(path, weights_only=True)
        except Exception:  # torch has no one error for a damaged file
            raise FedcoreError(f"{path} is damaged. Delete it to go on with an empty task.state.") from None
        if saved["format"] != FORMAT:
            raise FedcoreError(f"{path} was written by a newer fedcore. Upgrade to go on.")
        state: State = saved["state"]
        return state

    def _write(self, task: int, state: State) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with replacing(self._path(task), mode=0o600) as draft:
            with draft.open("wb") as file:
                torch.save({"format": FORMAT, "state": state}, file)
            if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(draft):
                raise FedcoreError(
                    f"task.state holds a {unsafe[0]}. Keep to tensors, numbers, text, lists and dicts, "
                    "such as optimizer.state_dict()."
                )

    def _drop(self, task: int) -> None:
        self._path(task).unlink(missing_ok=True)

    def _path(self, task: int) -> Path:
        return self._folder / f"{self._name}-{task}.pt"
