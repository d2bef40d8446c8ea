"""What the sites have agreed about their data: all that turns a raw row into a model's input and back."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from fedcore.pieces import Share

MAX_CLASSES = 1000
MAX_INPUTS = 1_000_000
MAX_VALUE_LENGTH = 200
FLAG_SCALE = 0.5

Text = Annotated[str, Field(max_length=MAX_VALUE_LENGTH)]
Scale = Annotated[float, Field(gt=0)]
Shape = Annotated[tuple[Annotated[int, Field(ge=1)], ...], Field(max_length=3)]
InputKind = Literal["table", "vectors", "images", "nodes", "graphs"]
TaskName = Literal["classification", "regression", "survival"]


class Plain(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class Feature(Plain):
    """A category is one input for each level. A number is (x - center) / scale, and 0 where it is missing."""

    name: Text
    kind: Literal["number", "date", "category"]
    levels: tuple[Text, ...] = ()
    log: bool = False  # x is first replaced by sign(x) log(1 + |x|)
    center: float = 0.0
    scale: Scale = 1.0
    gaps: bool = False  # a second input says whether it is missing
    shares: tuple[Share, ...] = ()  # of all sites' rows that have each level, or a gap

    @property
    def is_flag(self) -> bool:
        """Whether it is a number that is only ever 0 or 1."""
        return self.kind == "number" and self.scale == FLAG_SCALE and not self.log and 0 < self.center < 1

    @property
    def width(self) -> int:
        return len(self.levels) if self.kind == "category" else 1 + self.gaps


class Target(Plain):
    """`center` and `scale` are those of a quantity, or in survival of log(1 + time)."""

    name: Text
    task: TaskName
    event: Text | None = None
    classes: Annotated[tuple[Text, ...], Field(max_length=MAX_CLASSES)] = ()
    weights: tuple[Scale, ...] = ()  # the prediction is the class with the highest probability times weight
    benign: int | None = None  # the one class that is not an attack
    benign_kept: Annotated[float, Field(gt=0, le=1)] = 1.0  # the share of its rows that is trained on
    center: float = 0.0
    scale: Scale = 1.0


class InputSpec(Plain):
    """`shape` is that of one image or vector, or of one node's features."""

    kind: InputKind = "table"
    shape: Shape = ()
    mean: tuple[float, ...] = (0.0,)  # of each channel, on a scale of 0 to 1; or of each feature of a node
    deviation: tuple[Scale, ...] = (1.0,)
    augment: bool = False


class Preparation(Plain):
    format: Text
    inputs: InputSpec
    target: Target
    features: tuple[Feature, ...] = ()
    gain: Scale = 1.0  # multiplies a table's inputs
    rows: int = 0  # for training, at all sites together
    left_out: tuple[tuple[Text, Text], ...] = ()  # columns, with the reason

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inputs.shape or (sum(feature.width for feature in self.features),)

    @property
    def outputs(self) -> int:
        return len(self.target.classes) or 1

    def digest(self) -> dict[str, Any]:
        """What people want to know of it."""
        return {
            "task": self.target.task,
            "target": self.target.name,
            "classes": list(self.target.classes),
            "favoured": [
                name
                for name, weight in zip(self.target.classes, self.target.weights, strict=False)
                if weight > 1
            ],
            "features": [feature.name for feature in self.features],
            "left_out": dict(self.left_out),
        }

    @model_validator(mode="after")
    def _is_small_enough(self) -> Self:
        if math.prod(self.shape) > MAX_INPUTS:
            raise ValueError(f"a row would have over {MAX_INPUTS:,} inputs")
        return self


Question = Literal["outline", "levels", "sums"]

# A code is a number with few distinct values, which may stand for a category.
Finding = Literal["number", "code", "date", "text", "empty", "identifier", "free text", "set aside"]


class Outline(Plain):
    """A site's columns and their kinds, without any value."""

    rows: Annotated[int, Field(ge=0, lt=10**11)]
    inputs: InputSpec
    target: tuple[Text, Finding]
    columns: tuple[tuple[Text, Finding], ...]


class Levels(Plain):
    """The values that are common at a site, for each feature of the draft; and its classes."""

    features: tuple[tuple[Text, ...], ...]
    classes: Annotated[tuple[Text, ...], Field(max_length=MAX_CLASSES)]


Total = Annotated[float, Field(ge=-1e100, le=1e100)]


class Sums(Plain):
    """A site's sums, for each feature or channel of the draft; and for the target. Sites' sums add up."""

    features: tuple[tuple[Total, ...], ...]
    target: tuple[Total, ...]
