"""How much of appended data is held out, in a log and in a wide table alike."""

import math

from ..schema import Objective

HELD_OUT = 0.1
"""The usual share of each held-out split."""
_RARE_LABELS = 20


def held_out_size(new: int, total: int, objective: Objective) -> int:
    """Say how many of `total` targets each held-out split takes, when `new` of them have just been appended.

    The usual share of all would keep many days from the model. So it is that share of the new ones, with a floor that
    leaves enough to judge by.
    """
    rarer = min(objective.mean, 1 - objective.mean) if objective.loss == "binary" else 1
    floor = max(2 * math.sqrt(total), _RARE_LABELS / max(rarer, 1 / total))
    return math.ceil(min(max(HELD_OUT * new, floor), HELD_OUT * total))


def is_increment(new: int, total: int) -> bool:
    """Tell whether the new targets are fewer than the earlier ones. More are split as in a first `prepare`."""
    return 2 * new < total
