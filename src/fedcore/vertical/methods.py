"""The vertical methods. Each is a few traits, which the server's flows and the parties' learners read."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from fedcore.pieces import NonNegative, Slot

Width = Annotated[int, Field(ge=1, le=1024)]
Estimator = Literal["sgd", "svrg", "saga"]


class Method:
    is_linear: ClassVar[bool] = False  # parties give masked partial products in place of embeddings
    is_cached: ClassVar[bool] = False  # each party runs at its own pace, against a cache of the others
    takes_holders: ClassVar[Literal["one", "some", "all"]] = "one"
    width: int = 1
    noise: float = 0.0
    compensation: float = 0.0
    catch_up: float = 1.0  # the most by which a party that is behind raises its rate
    merges: int = 1  # in each round, of the holders' heads
    estimator: Estimator = "sgd"


VERTICAL: Slot[Method] = Slot("vertical", base=Method)


@VERTICAL.register("split")
@dataclass(kw_only=True)
class SplitTraining(Method):
    """One network, cut by columns. Every party takes part in every step."""

    width: Width = 16
    noise: NonNegative = 0.0


@VERTICAL.register("vafl")
@dataclass(kw_only=True)
class Vafl(SplitTraining):
    """VAFL: each party steps at its own pace, against cached embeddings (Chen, Jin, Sun and Yin 2020)."""

    is_cached = True

    compensation: Annotated[float, Field(ge=0, le=1)] = 0.0
    catch_up: Annotated[float, Field(ge=1, le=100)] = 4.0


@VERTICAL.register("cascade")
@dataclass(kw_only=True)
class Cascade(SplitTraining):
    """Several parties hold labels for different rows, and each runs a head (after Xia et al. 2021)."""

    takes_holders = "some"

    merges: Annotated[int, Field(ge=1, le=1000)] = 4
    compensation: NonNegative = 0.0


@VERTICAL.register("vfb2")
@dataclass(kw_only=True)
class Vfb2(Method):
    """VFB2: a linear model, whose label holders send the loss's slopes to the rest (Zhang et al. 2021)."""

    is_linear, takes_holders = True, "some"

    estimator: Estimator = "svrg"


@VERTICAL.register("afsgd-vp")
@dataclass(kw_only=True)
class AfsgdVp(Method):
    """AFSGD-VP: a linear model. Every party has the labels, and updates its own block (Gu et al. 2020)."""

    is_linear, takes_holders = True, "all"

    estimator: Estimator = "svrg"
