"""The tie between a live torch module and its layout."""

from collections.abc import Collection
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from fedcore.errors import FedcoreError, Refused
from fedcore.layout import BESIDE, Layout, Tensors, allocate_all, is_finite
from fedcore.messages import Entry, Role
from fedcore.models.activity import activity
from fedcore.text import suggest
from fedcore.wire.frames import MAX_LIST_LENGTH


class Binding:
    def __init__(
        self,
        model: nn.Module,
        private: Collection[str] = (),
        beside: Tensors = MappingProxyType({}),
        hidden: Collection[str] = (),
    ) -> None:
        """Tensors `beside` travel with the model. `private` entries come from the server once, and never
        go back. It does not even hear of the `hidden` entries or modules."""
        self._private, self._beside = set(private), {BESIDE + name: own for name, own in beside.items()}
        # Compiling and data parallelism prefix every name. Other sites may use neither.
        while (inner := _wrapped(model)) is not None:
            model = inner
        self._model, self._hidden = model, _entries_under(model, hidden)
        self._state = self._read_state()
        self._traits: list[Any] = []
        self._plain: dict[str, Tensor] = {}  # the same memory as `_state`, outside autograd
        self._viewed: tuple[Tensors, dict[str, Tensor]] = ({}, {})
        if any(map(nn.parameter.is_lazy, self._state.values())):
            raise Refused("The model has lazy layers with no shape yet. Run one batch through it first.")
        for name, tensor in self._state.items():
            if tensor.is_meta or tensor.layout != torch.strided:
                raise Refused(
                    f"'{name}' is a sparse or meta tensor. Make it dense, or a non-persistent buffer."
                )
        if len(self._state) > MAX_LIST_LENGTH:
            raise Refused(f"The model has {len(self._state):,} tensors; the limit is {MAX_LIST_LENGTH:,}.")
        # A buffer that holds infinities, such as an attention mask, is a constant and not a statistic.
        self._constants = {
            name
            for name, tensor in self._state.items()
            if not isinstance(tensor, nn.Parameter) and not is_finite(tensor)
        }
        try:
            self.layout = Layout(self._describe())
        except FedcoreError as error:
            raise Refused(f"This model cannot be federated: {error}.") from None

    def load(self, segments: Tensors) -> None:
        """Copy segments into the model, in place, so that an optimiser keeps its parameters."""
        self._refresh()
        views = self._views_of(segments)
        torch._foreach_copy_([self._plain[name] for name in views], list(views.values()))

    def dump(self, into: Tensors) -> Tensors:
        """Copy the model into whichever segments `into` has."""
        self._refresh()
        views = self._views_of(into)
        torch._foreach_copy_(list(views.values()), [self._plain[name] for name in views])
        return into

    def _views_of(self, segments: Tensors) -> dict[str, Tensor]:
        # A site gets the same memory round after round, and for many small tensors views are the main cost.
        if self._viewed[0] is not segments:
            self._viewed = segments, self.layout.views(segments)
        return self._viewed[1]

    def _refresh(self) -> None:
        """Follow the model, whose tensors may be replaced, and check that it is the one that joined."""
        self._state = self._read_state()
        traits = [
            (n, t.data_ptr(), t.shape, t.stride(), t.dtype, t.requires_grad) for n, t in self._state.items()
        ]
        if traits == self._traits:
            return
        if problem := self.layout.difference(self._describe()):
            raise FedcoreError(
                f"The model changed after joining: {problem}. "
                "Add, cast, tie and freeze layers before joining, in the same way at every site."
            )
        self._traits, self._plain = traits, {name: tensor.detach() for name, tensor in self._state.items()}

    def dump_whole(self) -> Tensors:
        return self.dump(allocate_all(self.layout.whole))

    def hidden_state(self) -> dict[str, Tensor]:
        state = self._model.state_dict() if self._hidden else {}
        return {name: state[name].to("cpu", copy=True) for name in self._hidden}

    def load_hidden(self, state: Tensors) -> None:
        if state:
            self._model.load_state_dict(state, strict=False)

    def state_dict(self) -> dict[str, Tensor]:
        return self.layout.unpack(self.dump_whole())

    def frozen_digest(self) -> str:
        return self.layout.frozen_digest(self._state)

    def changes(self) -> int:
        return activity(self._state.values())

    def _read_state(self) -> dict[str, Tensor]:
        state = self._model.state_dict(keep_vars=True)
        return {
            name: value
            for name, value in state.items()
            if isinstance(value, Tensor) and name not in self._hidden
        } | self._beside

    def _describe(self) -> list[Entry]:
        entries = _describe(self._state, self._constants)
        private = {entry.owner or entry.name for entry in entries if entry.name in self._private}
        return [entry._replace(role="private") if entry.name in private else entry for entry in entries]


def _entries_under(model: nn.Module, names: Collection[str]) -> set[str]:
    """With whatever is tied to them."""
    state = (
        {name: own for name, own in model.state_dict(keep_vars=True).items() if isinstance(own, Tensor)}
        if names
        else {}
    )
    found: set[int] = set()
    for name in names:
        if not (under := {id(own) for key, own in state.items() if f"{key}.".startswith(f"{name}.")}):
            known = [*filter(None, dict(model.named_modules())), *state]
            raise Refused(f"The model has no weights under '{name}' to keep private. {suggest(name, known)}")
        found |= under
    return {name for name, own in state.items() if id(own) in found}


def _wrapped(model: nn.Module) -> nn.Module | None:
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        inner: nn.Module = model.module
        return inner
    return model._modules.get("_orig_mod")


def _describe(state: Tensors, constants: Collection[str]) -> list[Entry]:
    owners: dict[object, str] = {}
    entries = []
    for name in sorted(state):
        tensor = state[name]
        shape, dtype = tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")
        memory = (tensor.device, tensor.data_ptr(), shape, tensor.stride(), dtype)
        owner = owners.setdefault(memory, name) if tensor.numel() else name
        if owner == name:
            entries.append(Entry(name, _role(tensor, name in constants), dtype, shape))
        else:
            entries.append(Entry(name, "alias", dtype, shape, owner))
    return entries


def _role(tensor: Tensor, constant: bool) -> Role:
    if isinstance(tensor, nn.Parameter):
        return "trainable" if tensor.requires_grad else "frozen"
    if constant:
        return "frozen"
    return "statistic" if tensor.is_floating_point() else "counter"
