"""The items' side of the history statistics: what an export stored, and what a log has added since."""

import threading
from typing import NamedTuple

import numpy as np

from ..compiled import njit
from ..features.families import Compiled
from ..features.statistics import HistoryStatistics, Timelines
from ..features.subjects import Subjects
from ..features.timeline import usual_times
from .growing import GrowingArray
from .logged_histories import LoggedHistories

_SMALLEST_PART, _SHRINKING = 256, 8


class _Parts(NamedTuple):
    """The timelines of consecutive runs of the log's events. Part `i` has those from `bounds[i]` to the next bound."""

    bounds: list[int]
    timelines: list[Timelines]
    compiled: Compiled


@njit(nogil=True, cache=True)
def _stopped(moments: np.ndarray, latest: np.ndarray, until: float, now: float, silence: float) -> np.ndarray:
    """Hold each moment to a silence after the latest known event: the log's, or else the stored state's last."""
    stopped = np.empty(len(moments))
    for at, moment in enumerate(moments):
        only_stored = moment > until and not until <= latest[at] < moment
        stop = now if np.isinf(moment) else (until if only_stored else latest[at]) + silence
        stopped[at] = min(moment, np.nextafter(stop, np.inf))
    return stopped


class ItemPasts:
    """This keeps the timelines of the families without a user up to date. Threads may share it.

    A timeline cannot change, so new events make a part of their own, and the parts' totals are added when they are
    read. Each part is kept several times smaller than the one before by building the last ones again together. So the
    parts stay few, an event is built again only a few times, and the first part, of the log at the start, never is.
    """

    def __init__(self, statistics: HistoryStatistics, log: LoggedHistories | None) -> None:
        self._statistics, self._spec, self._log = statistics, statistics.spec, log
        self._parts: dict[bool, _Parts] = {}
        self._times, self._now, self._count = GrowingArray(np.zeros(0)), self._spec.until, 0
        self._building, self._timing = threading.Lock(), threading.Lock()
        if log is not None:
            log.on_added.append(self._catch_up)
            self._catch_up()

    def clock(self, moments: np.ndarray) -> np.ndarray:
        """Stop the clock where the known events end, or every item would seem to die out as a log grows stale.

        A request that has no time has an infinite moment, and is made just after the last event that is no stray.
        """
        with self._timing:
            times = self._times.array
            # With no earlier event this is the last of all, which stops no clock.
            latest = times[times.searchsorted(moments) - 1] if len(times) else np.full(len(moments), np.inf)
            now = self._now
        silence = 0 if self._log is None else self._spec.silence
        return _stopped(moments.astype(float), latest, float(self._spec.until), float(now), float(silence))

    def timelines(self, early: bool) -> Compiled:
        """Return what a request reads. The stored state holds an `early` one's future, so that reads the log alone."""
        if early not in self._parts:
            with self._building:
                if early not in self._parts:
                    self._keep(early, [0, self._count], [self._built(0, self._count, early, first=True)])
        return self._parts[early].compiled

    def _keep(self, early: bool, bounds: list[int], timelines: list[Timelines]) -> None:
        self._parts[early] = _Parts(bounds, timelines, self._statistics.compiled(timelines, of_users=False))

    def _events(self, start: int, stop: int) -> tuple[Subjects, np.ndarray]:
        """A carried history tells nothing of the items, or one request would change another's scores."""
        if self._log is not None:
            return self._log.since(start, stop)
        none = np.zeros(0, np.uint64)
        events = Subjects(none, none, none, np.zeros(0), dict.fromkeys(self._statistics.contexts, none))
        return events, np.zeros((0, 1 + len(self._spec.signals)), np.float32)

    def _built(self, start: int, stop: int, early: bool, first: bool = False) -> Timelines:
        statistics, (events, amounts) = self._statistics, self._events(start, stop)
        if early:
            return statistics.timelines(events, amounts, of_users=False)
        new, stored = statistics.not_stored(events, amounts), statistics.stored_state() if first else None
        return statistics.timelines(events.take(new), amounts[new], of_users=False, start=stored)

    def _catch_up(self) -> None:
        assert self._log is not None
        with self._building:
            if (count := len(self._log)) == self._count:
                return
            self._add_times(np.unique(self._events(self._count, count)[0].time.astype(float)))
            for early, (bounds, timelines, _) in list(self._parts.items()):
                kept = len(timelines)
                while kept > 1 and bounds[kept] - bounds[kept - 1] < max(
                    _SMALLEST_PART, _SHRINKING * (count - bounds[kept])
                ):
                    kept -= 1
                rebuilt = self._built(bounds[kept], count, early)
                self._keep(early, [*bounds[: kept + 1], count], [*timelines[:kept], rebuilt])
            self._count = count

    def _add_times(self, new: np.ndarray) -> None:
        known = self._times.array
        start = int(known.searchsorted(new[0]))
        later = known[start:]
        places = later.searchsorted(new)
        lacking = places == later.searchsorted(new, "right")
        merged = np.insert(later, places[lacking], new[lacking])
        with self._timing:
            self._now = max(usual_times(self._times.extend(merged, start))[-1], self._spec.until)
