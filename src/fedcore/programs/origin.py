"""Where the model comes from, and whether a site's model is the same one."""

from collections.abc import Sequence
from pathlib import Path

import torch

from fedcore.errors import FedcoreError, Refused
from fedcore.job import Job
from fedcore.layout import BESIDE, Layout, Tensors, allocate_all, is_finite
from fedcore.messages import Entry
from fedcore.preparation import Preparation
from fedcore.runs.model_file import read_model
from fedcore.training import LocalRule
from fedcore.training.shared import bind


class Origin:
    """The server builds the model if it can. Otherwise the first site to join describes it."""

    def __init__(self, init: Tensors | None = None) -> None:
        self.layout: Layout | None = None
        self._settled = False
        self._init = init
        self._initial: Tensors | None = None
        self.frozen: Tensors = {}
        self.frozen_digest: str | None = None

    @classmethod
    def of(cls, job: Job) -> "Origin":
        init = read_model(Path(job.init)) if job.init else None
        for name, tensor in (init or {}).items():
            if tensor.is_floating_point() and torch.isnan(tensor).any():
                raise Refused(f"--init {job.init} has NaN in '{name}'. Start from other weights.")
        return cls(init)

    def build(self, job: Job, preparation: Preparation, rule: LocalRule) -> None:
        binding = bind(rule, job, preparation).binding
        rule.stock()
        if self._init:
            entries = binding.layout.views(binding.dump_whole()).items()
            self._init = {**self._init, **{name: own for name, own in entries if name.startswith(BESIDE)}}
        if problem := self._misfit(binding.layout):
            raise Refused(f"--init {job.init} does not fit --model {job.model}: {problem}.")
        self.layout, self._settled = binding.layout, True
        self._initial = None if self._init else binding.dump_whole()

    def objection(self, entries: Sequence[Entry]) -> str | None:
        """Why a site with these entries cannot take part."""
        if self.layout:
            problem = self.layout.difference(entries)
            return problem and f"its model differs: {problem}"
        try:
            layout = Layout(entries)
        except FedcoreError as error:
            return str(error)
        if problem := self._misfit(layout):
            return f"its model does not fit the server's --init file: {problem}"
        self.layout = layout
        return None

    def reopen(self) -> None:
        """Forget a layout that no site here vouches for, so that a mistaken first site can correct it."""
        if not self._settled:
            self.layout = None

    def take_initial(self) -> Tensors | None:
        """All segments of the initial model, or None if a site must upload them."""
        if self._init is None or self.layout is None:
            initial, self._initial = self._initial, None
            return initial
        init, self._init = _by_owner(self._init, self.layout), None
        segments = allocate_all(self.layout.whole)
        for name, view in self.layout.views(segments).items():
            view.copy_(init[name])
        return segments

    def settle(self, layout: Layout, frozen: Tensors) -> None:
        self.layout, self.frozen, self._settled = layout, frozen, True
        self.frozen_digest = layout.frozen_digest(layout.views(frozen))

    def _misfit(self, layout: Layout) -> str | None:
        if self._init is None:
            return None
        if extra := self._init.keys() - layout.by_name.keys():
            return f"the model has no '{min(extra)}'"
        init = _by_owner(self._init, layout)
        for name in layout.places:
            entry = layout.by_name[name]
            if name not in init:
                return f"the file has no '{name}'"
            if init[name].shape != entry.shape:
                return f"'{name}' is {list(entry.shape)}, but {list(init[name].shape)} in the file"
            if entry.role != "frozen" and not is_finite(init[name]):
                return f"'{name}' is not finite in the file"
        return None


def _by_owner(state: Tensors, layout: Layout) -> Tensors:
    """A file may keep tied weights under any one of their names."""
    return {layout.by_name[name].owner or name: tensor for name, tensor in state.items()}
