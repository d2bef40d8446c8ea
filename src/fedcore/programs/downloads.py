"""The least that a site needs to have the present model."""

from collections.abc import Callable

import torch

from fedcore.compression.transfer import Transfer
from fedcore.layout import PACKED, Tensors
from fedcore.messages import WITH_THE_MODEL, Task
from fedcore.programs.global_model import GlobalModel


class Downloads:
    """A site is known to hold a version once it has answered a task on it. In any doubt it gets the whole."""

    def __init__(self) -> None:
        self._held: dict[str, int] = {}
        self._present: Callable[[], GlobalModel] | None = None
        self._last: tuple[object, Tensors | None] = None, None  # a cohort shares one

    def begin(self, transfer: Transfer, present: Callable[[], GlobalModel]) -> None:
        if transfer.shortens_downloads:
            self._transfer, self._present = transfer, present

    def answered(self, site_id: str, task: Task) -> None:
        if self._present and task.kind in WITH_THE_MODEL:
            self._held[site_id] = task.version

    def forget(self, site_id: str) -> None:
        self._held.pop(site_id, None)

    def shortened(self, site_id: str, task: Task, weights: Tensors) -> Tensors:
        if (
            not self._present
            or site_id not in self._held
            or weights is not (model := self._present()).segments
        ):
            return weights
        behind = model.version - self._held[site_id] if self._transfer.codec.both else None
        if self._last[0] != (key := (model.version, behind, task.round, task.kind)):
            packed = self._shallow(model, task) if behind is None else model.trail.since(behind)
            self._last = key, None if packed is None else model.layout.with_buffers({PACKED: packed}, weights)
        return self._last[1] or weights

    def _shallow(self, model: GlobalModel, task: Task) -> torch.Tensor | None:
        if task.kind != "train" or (entries := self._transfer.split.entries(task.round, None)) is None:
            return None
        values = model.layout.widen_role(model.segments, "trainable")[entries]
        return values.view(torch.uint8) if values.nbytes < model.layout.trainable_bytes else None
