"""Counting that threads may share."""

import threading
from collections import Counter
from collections.abc import Iterable

_lock = threading.Lock()


def add_to(tally: Counter[str], name: str, count: int) -> None:
    """Add to a count. `+=` reads and then writes, and loses what another thread adds in between."""
    with _lock:
        tally[name] += count


def add_all(tally: Counter[str], counts: Iterable[tuple[str, int]]) -> None:
    """Add to several counts."""
    with _lock:
        for name, count in counts:
            tally[name] += count
