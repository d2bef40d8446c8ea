"""A site's own state across its restarts and the server's.

State is filed under the task that produced it. The server says which task last counted, so the state of
a rejected, late or rolled-back task is never built on.
"""

from pathlib import Path
from typing import Any

import torch

from fedcore.errors import FedcoreError
from fedcore.files import replacing
from fedcore.messages import Task

FORMAT = 1


class SiteMemory:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._filed = {int(path.stem.removeprefix("state-")) for path in folder.glob("state-[0-9]*.pt")}

    def recall(self, task: Task) -> dict[str, Any]:
        """The state to start `task` from. Drops whatever no crash could bring back."""
        for stale in self._filed - set(task.lineage):
            self._path(stale).unlink(missing_ok=True)
            self._filed.remove(stale)
        if not task.lineage or task.lineage[0] not in self._filed:
            return {}
        path = self._path(task.lineage[0])
        try:
            saved = torch.load(path, weights_only=True)
        except Exception:  # torch has no one error for a damaged file
            raise FedcoreError(f"{path} is damaged. Delete it to go on with an empty task.state.") from None
        if saved["format"] != FORMAT:
            raise FedcoreError(f"{path} was written by a newer fedcore. Upgrade to go on.")
        state: dict[str, Any] = saved["state"]
        return state

    def file(self, task: Task, state: dict[str, Any]) -> None:
        """Call before replying, so that whatever the server counts is on disk here."""
        if not state:
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        with replacing(self._path(task.id), mode=0o600) as draft:
            with draft.open("wb") as file:
                torch.save({"format": FORMAT, "state": state}, file)
            if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(draft):
                raise FedcoreError(
                    f"task.state holds a {unsafe[0]}. Keep to tensors, numbers, text, lists and dicts, "
                    "such as optimizer.state_dict()."
                )
        self._filed.add(task.id)

    def _path(self, task: int) -> Path:
        return self._folder / f"state-{task}.pt"
