"""How much an update counts when the model has moved on by `versions` since its site started."""

from collections.abc import Callable

from fedcore.pieces import NonNegative, Slot

STALENESS: Slot[Callable[[int], float]] = Slot("staleness", inputs=1)


@STALENESS.register("constant")
def constant(versions: int) -> float:
    """No discount."""
    return 1.0


@STALENESS.register("polynomial")
def polynomial(versions: int, *, a: NonNegative = 0.5) -> float:
    """(staleness + 1) ** -a (Xie et al. 2019; FedBuff uses a = 0.5)."""
    return float((versions + 1) ** -a)


@STALENESS.register("hinge")
def hinge(versions: int, *, a: NonNegative = 10, b: NonNegative = 4) -> float:
    """1 up to a staleness of b, then 1 / (a (staleness - b) + 1) (Xie et al. 2019)."""
    return 1 / (a * max(0, versions - b) + 1)
