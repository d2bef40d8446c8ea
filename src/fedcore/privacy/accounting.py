"""From noise to epsilon and back. A multiplier is the noise's deviation over the sensitivity."""

import importlib
import logging
import math
import warnings
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcore.errors import Refused

Rdp = NDArray[np.float64]  # Renyi divergences at ORDERS. Those of several releases add up.

ORDERS = np.array([*range(2, 65), 96, 128, 256, 512])
MOST_EXACT_ORDER = 64
LEAST_NOISE, MOST_NOISE = 1e-2, 1e7


@cache
def opacus() -> Any:
    """Importing it takes a second, and sets up logging, which is the user's program's to do."""
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    module = importlib.import_module("opacus")
    root.handlers[:] = handlers
    root.setLevel(level)
    return module


def gaussian(multiplier: float) -> Rdp:
    return np.asarray(ORDERS / (2 * multiplier**2))


def poisson(rate: float, multiplier: float) -> Rdp:
    """Each takes part by its own secret coin."""
    return np.asarray(
        opacus().accountants.analysis.rdp.compute_rdp(
            q=rate, noise_multiplier=multiplier, steps=1, orders=ORDERS.tolist()
        )
    )


def fixed_size(rate: float, multiplier: float) -> Rdp:
    """A secret draw without replacement, which Opacus lacks: Theorem 27 of Wang, Balle and Kasiviswanathan
    (2019). Here one member takes another's place, which doubles the sensitivity."""
    import mpmath
    from scipy.special import binom, logsumexp

    sizes, variance = np.arange(MOST_EXACT_ORDER + 1), (multiplier / 2) ** 2
    with mpmath.workdps(600):  # differences of high order cancel all but their last digits
        row, logs = [mpmath.exp(mpmath.mpf(n * (n - 1)) / (2 * variance)) for n in sizes.tolist()], []
        while row:
            logs.append(float(mpmath.log(abs(row[0]))))
            row = [after - before for before, after in pairwise(row)]
    moments = (np.take(logs, sizes - sizes % 2) + np.take(logs, sizes + sizes % 2)) / 2
    terms = np.minimum(math.log(4) + moments, math.log(2) + sizes * (sizes - 1) / (2 * variance))
    terms[:2] = 0, -math.inf
    terms += sizes * math.log(rate)
    orders = ORDERS[ORDERS <= MOST_EXACT_ORDER]
    bound = gaussian(multiplier / 2)
    sums = np.array([logsumexp(terms[: order + 1], b=binom(order, sizes[: order + 1])) for order in orders])
    bound[: len(orders)] = np.minimum(bound[: len(orders)], sums / (orders - 1))
    return bound


def epsilon_of(rdp: Rdp, delta: float) -> float:
    get_privacy_spent = opacus().accountants.analysis.rdp.get_privacy_spent
    with warnings.catch_warnings(action="ignore"):  # that more orders might give a lower bound
        return max(0.0, float(get_privacy_spent(orders=ORDERS, rdp=rdp, delta=delta)[0])) if rdp.any() else 0


def least_noise(excess: Callable[[float], float]) -> float:
    """The smallest multiplier whose `excess` over the budget is not positive."""
    from scipy.optimize import brentq

    if excess(MOST_NOISE) > 0:
        raise Refused("No amount of noise makes so long a run that private. Raise --dp's epsilon or delta.")
    if excess(LEAST_NOISE) <= 0:
        return LEAST_NOISE
    root = brentq(lambda log: excess(math.exp(log)), math.log(LEAST_NOISE), math.log(MOST_NOISE), xtol=1e-6)
    return math.exp(root + 2e-6)


def multiplier_for(rdp: Callable[[float], Rdp], epsilon: float, delta: float) -> float:
    return least_noise(lambda multiplier: math.log((epsilon_of(rdp(multiplier), delta) + 1e-12) / epsilon))


@cache
def exact_multiplier(epsilon: float, delta: float) -> float:
    """For one Gaussian release (Balle and Wang 2018). The textbook's formula is too small above epsilon 1."""
    from scipy.special import log_ndtr

    def excess(z: float) -> float:
        above, below = log_ndtr(0.5 / z - epsilon * z), log_ndtr(-0.5 / z - epsilon * z)
        return math.exp(above) - math.exp(min(0, epsilon + below)) - delta

    return least_noise(excess)
