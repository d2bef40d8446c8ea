"""Slots, and the pieces that fill them.

A piece is named as `NAME:key=value,key=value`, or as `FILE.py:name:key=value` for a user's own.
"""

import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from types import ModuleType, TracebackType
from typing import TYPE_CHECKING, Annotated, Any, Generic, TypeVar

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from fedcore.errors import FedcoreError, Refused
from fedcore.text import flag, suggest, summarise

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
Source = TypeVar("Source", bound=Callable[..., Any])

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(ge=0, le=1)]

_FILE_SPEC = re.compile(r"(?P<path>.+\.py)(?::(?P<name>[^:]*)(?::(?P<settings>.*))?)?")


class Hooked:
    """A piece whose base class has hooks that do nothing."""

    def replaces(self, *hooks: str) -> bool:
        return any(sum(hook in vars(kind) for kind in type(self).__mro__) > 1 for hook in hooks)


class Stateful:
    """A piece that remembers. Whatever it puts in `state` is checkpointed and restored."""

    @cached_property
    def state(self) -> "dict[str, Tensor]":
        return {}

    def remember(self, **numbers: float) -> None:
        import torch

        self.state |= {name: torch.tensor(value, dtype=torch.float64) for name, value in numbers.items()}

    def recall(self, name: str, default: float) -> float:
        return float(self.state.get(name, default))


def names_a_file(spec: str) -> bool:
    return _FILE_SPEC.fullmatch(spec) is not None


def parameters(source: Callable[..., Any], inputs: int) -> dict[str, inspect.Parameter]:
    """The parameters that a spec may set: all but the leading `inputs` that the caller supplies."""
    named = inspect.signature(source, eval_str=True).parameters.values()
    return {
        p.name: p
        for index, p in enumerate(named)
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        and (
            index >= inputs or p.kind is p.KEYWORD_ONLY or inspect.isclass(source) or p.default is not p.empty
        )
    }


class Blame:
    """A context in which a piece runs. Its exceptions become an error that names it and the line."""

    def __init__(self, option: str, spec: str, error: type[FedcoreError] = FedcoreError) -> None:
        self._piece, self._error = f"{flag(option)} {spec}", error

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, Exception) and not isinstance(error, FedcoreError):
            frames = [
                frame for frame in traceback.extract_tb(trace) if Path(frame.filename).name in self._piece
            ]
            place = f" (line {frames[-1].lineno})" if frames else ""
            raise self._error(f"{self._piece} raised {summarise(error)}{place}") from error


class Slot(Generic[T]):
    """The pieces that one job option can name.

    A class is instantiated with its parameters. A function, whose first `inputs` parameters are
    the caller's to supply, has the rest bound, and then goes through `lift`, if the slot has one.
    """

    def __init__(
        self,
        option: str,
        *,
        inputs: int = 0,
        base: type | None = None,
        lift: Callable[[partial[Any]], T] | None = None,
    ) -> None:
        self.option = option
        self.inputs = inputs
        self.pieces: dict[str, Callable[..., Any]] = {}
        self._base = base
        self._lift = lift

    def register(self, name: str) -> Callable[[Source], Source]:
        def add(source: Source) -> Source:
            self.pieces[name] = source
            return source

        return add

    def build(self, spec: str) -> T:
        with Blame(self.option, spec, Refused):
            return self._build(spec)

    def _build(self, spec: str) -> T:
        try:
            source, settings = self._find(spec)
            values = _parse_settings(parameters(source, self.inputs), settings)
            if inspect.isclass(source) and self._base:
                piece: Any = source(**values)
            else:
                piece = self._lift(partial(source, **values)) if self._lift else partial(source, **values)
            if self._base and not isinstance(piece, self._base):
                raise Refused(f"it must be a subclass of {self._base.__module__}.{self._base.__name__}.")
        except Refused as error:
            raise Refused(f"{flag(self.option)} {spec}: {error}") from None
        built: T = piece
        return built

    def _find(self, spec: str) -> tuple[Callable[..., Any], str]:
        if match := _FILE_SPEC.fullmatch(spec):
            return _load(Path(match["path"]), match["name"] or ""), match["settings"] or ""
        name, _, settings = spec.partition(":")
        if name not in self.pieces:
            raise Refused(f"there is no '{name}'. {suggest(name, self.pieces)}")
        return self.pieces[name], settings


def _parse_settings(known: dict[str, inspect.Parameter], settings: str) -> dict[str, Any]:
    values = {}
    for setting in filter(str.strip, settings.split(",")):
        key, equals, value = (part.strip() for part in setting.partition("="))
        if not equals:
            raise Refused(f"write '{setting}' as key=value. {suggest(key, known)}")
        if key not in known:
            raise Refused(f"there is no parameter '{key}'. {suggest(key, known)}")
        values[key] = _convert(known[key], value)
    for key, parameter in known.items():
        if key not in values and parameter.default is parameter.empty:
            raise Refused(f"it needs a value for '{key}'. Add {key}=VALUE after a colon.")
    return values


def _convert(parameter: inspect.Parameter, value: str) -> Any:
    if parameter.annotation is parameter.empty:
        with suppress(ValidationError):
            return TypeAdapter(Any).validate_json(value.lower())
        return value
    try:
        adapter = TypeAdapter(parameter.annotation, config=ConfigDict(arbitrary_types_allowed=True))
        return adapter.validate_python(value)
    except ValidationError as error:
        raise Refused(f"{parameter.name}={value}: {error.errors()[0]['msg'].lower()}.") from None


def _load(path: Path, name: str) -> Callable[..., Any]:
    if not path.is_file():
        raise Refused(f"there is no file {path}. Paths are relative to the current folder.")
    module = _import(path.resolve())
    source: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(source):
        own = [key for key, value in vars(module).items() if inspect.getmodule(value) is module]
        problem = f"{path} does not define '{name}'" if name else f"write it as {path}:NAME"
        raise Refused(f"{problem}. {suggest(name, own) if own else 'It defines nothing.'}")
    return source


@cache
def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"fedcore_user_{len(sys.modules)}_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # the file may import its neighbours, as a script could
    spec.loader.exec_module(module)
    return module
