"""Chooses the layers that stay in float."""

import bisect
from collections.abc import Callable

import numpy as np


def in_bytes(
    alone: np.ndarray, products: np.ndarray, error: Callable[[np.ndarray], float], limit: float
) -> np.ndarray:
    """Which layers can be in int8 with an `error` within `limit`, given that of each `alone`.

    Squared errors roughly add up, so the layers with the least of that for their products go
    first. Each choice is then measured.
    """
    count, ranks = len(alone), np.argsort(np.argsort(alone**2 / products))
    if error(ranks >= 0) <= limit:
        return ranks >= 0
    most = bisect.bisect(range(1, count), False, key=lambda n: not error(ranks < n) <= limit)
    chosen = ranks < most
    so_far = error(chosen)
    for layer in np.argsort(ranks)[most + 1 :]:
        more = chosen | (np.arange(count) == layer)
        if np.hypot(so_far, alone[layer]) <= limit and (measured := error(more)) <= limit:
            chosen, so_far = more, measured
    return chosen
