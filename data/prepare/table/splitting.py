"""Decide which of a table's rows train, validate and test. A request's rows always stay together."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from ...dataset import FINAL, TEST, TRAIN, UNUSED, VALIDATION
from ...errors import QuorankError
from ...features.store import ColumnStore
from ...features.targets import require_two_labels
from ...hashing import key_of, numbered, uniforms
from ...io.times import read_cutoffs
from ...schema import Schema
from ..appending import HELD_OUT, held_out_size, is_increment
from ..settings import PrepareSettings

_FEW_MISSING, _OFTEN_MISSING = 0.01, 0.2
_MANY_TIMES = 10


def find_time(columns: Iterable[tuple[str, np.ndarray]], settings: PrepareSettings) -> tuple[str | None, list[str]]:
    """Choose the column of times that orders the rows, if any does. Also return lines for the report.

    A date that is often missing, or has too few values for three splits, describes a row rather than placing it.
    """
    clear, doubts, reasons = [], {}, []
    for name, times in columns:
        missing = int(np.isnan(times).sum())
        distinct = len(np.unique(times[:: 1 + len(times) // 100_000])) - bool(missing)
        gaps, few = f"is empty or unreadable in {missing:,} rows", f"has only {distinct} values"
        if missing > _OFTEN_MISSING * len(times) or distinct < 3:
            reasons.append(f"{name!r} {gaps if missing > _OFTEN_MISSING * len(times) else few}")
        elif missing > max(_FEW_MISSING * len(times), 1) or distinct < _MANY_TIMES:
            doubts[name] = few if distinct < _MANY_TIMES else gaps
        else:
            clear.append(name)
    if len(clear) == 1:
        return clear[0], []
    if settings.split != "auto" or settings.split_by:
        return None, []
    if clear or doubts:
        name = next(iter(clear or doubts))
        cause = f"{' and '.join(map(repr, clear))} all hold times" if clear else f"the time {name!r} {doubts[name]}"
        raise QuorankError(
            f"{cause}; split by the rows' own time with --time, as in --time {name!r}, or --split random"
        )
    return None, [f"the split is not by time, since {reason}; --time overrules that" for reason in reasons]


class Earlier(NamedTuple):
    """This holds the splits of the rows that a table was appended to, and whether it is split in the same way."""

    split: np.ndarray
    alike: bool


def split_rows(
    store: ColumnStore, schema: Schema, settings: PrepareSettings, fold: int = 0, earlier: Earlier | None = None
) -> np.ndarray:
    """Assign each row to a split. What the `earlier` data trained on is never held out.

    Fold k validates on the k-th share before the usual one. By time, the rows after it are not used.
    """
    if fold == FINAL:
        return np.where((usual := store.read("split")) == VALIDATION, TRAIN, usual)
    request, labels = store.read("request"), store.read("label")
    if schema.split == "none":
        return np.full(len(request), TRAIN, np.int8)
    new = _new_rows(store, schema, earlier, len(request)) if earlier else len(request)
    if earlier and earlier.alike and not new:
        return np.pad(earlier.split, (0, len(request) - len(earlier.split)), constant_values=TRAIN)
    if schema.split == "time":
        share = _appended_share(earlier, new, len(request), schema, settings.no_test) if earlier else HELD_OUT
        units = request
        split = _by_time(store.column(schema, str(schema.time)), request, schema, settings, fold, share)
    else:
        split = _at_random(units := _units(store, request, settings), labels, settings, fold)
    if earlier:
        # Random splits stay as they were, while those by time move on.
        stays = np.flatnonzero((earlier.split == TRAIN) | (earlier.alike and schema.split != "time"))
        of_unit = np.full(units.max() + 1, -1, np.int8)
        of_unit[units[stays]] = earlier.split[stays]
        split = np.where(of_unit[units] < 0, split, of_unit[units])
    if not fold and np.ptp(labels):
        for code, name in ((VALIDATION, "validation"), (TEST, "test")):
            own = labels[split == code]
            require_two_labels(name, len(own), _varies(own), schema.objective.label, schema.split == "time")
    return split


def _new_rows(store: ColumnStore, schema: Schema, earlier: Earlier, total: int) -> int:
    """Count the appended rows that could be held out. By time, those from before the held-out period cannot."""
    before, held_out = len(earlier.split), earlier.split != TRAIN
    if not (earlier.alike and schema.split == "time" and held_out.any()):
        return total - before
    times = store.column(schema, str(schema.time))
    return int(np.count_nonzero(times[before:] >= times[:before][held_out].min()))


def _appended_share(earlier: Earlier, new: int, total: int, schema: Schema, no_test: bool) -> float:
    """Return the share of all rows that each split by time holds out. Both must fit among those that never trained."""
    is_small = earlier.alike and is_increment(new, total)
    share = held_out_size(new, total, schema.objective) / total if is_small else HELD_OUT
    untrained = new + np.count_nonzero(earlier.split != TRAIN)
    return min(share, max(untrained, 1) / total / (2 - no_test))


def _levels(fold: int, no_test: bool, share: float = HELD_OUT) -> np.ndarray:
    """Return the shares of the rows that come before validation, before its end, and before the test split."""
    return 1 - share * (np.array([fold + 2, fold + 1, 1]) - no_test)


def _cuts(values: np.ndarray, levels: np.ndarray, method: Literal["linear", "higher"] = "linear") -> np.ndarray:
    """Return quantiles. That of all the rows lies past the greatest value."""
    return np.where(levels < 1, np.quantile(values, levels, method=method), np.inf)


def _varies(labels: np.ndarray) -> bool:
    return bool((labels != labels[:1]).any())


def _units(store: ColumnStore, request: np.ndarray, settings: PrepareSettings) -> np.ndarray:
    """Number the sets of rows that must stay in one split."""
    if not settings.split_by:
        return request
    units = np.zeros(request.max() + 1, np.int64)
    units[request] = (own := numbered(store.read("unit"))[0])
    if (units[request] != own).any():
        raise QuorankError(f"a group holds several values of --split-by {settings.split_by}; leave one out")
    return own


def _at_random(units: np.ndarray, labels: np.ndarray, settings: PrepareSettings, fold: int) -> np.ndarray:
    draws, levels = (
        uniforms(key_of(settings.seed, "split"), np.arange(units.max() + 1)),
        _levels(fold, settings.no_test),
    )
    needed = (TRAIN, VALIDATION) if settings.no_test else (TRAIN, VALIDATION, TEST)

    def assigned(positions: np.ndarray, cuts: np.ndarray) -> np.ndarray:
        return np.array([TRAIN, VALIDATION, TRAIN, TEST], np.int8)[cuts.searchsorted(positions, side="right")][units]

    usual = assigned(draws, _cuts(draws, _levels(0, settings.no_test)))
    if all(_varies(labels[usual == code]) for code in needed):
        return assigned(draws, _cuts(draws, levels)) if fold else usual
    # A rare label missed a split, so the units that have it are dealt out apart from the others.
    rare = np.bincount(units, labels != np.quantile(labels, 0.5, method="lower")) > 0
    if rare.sum() < len(needed):
        return assigned(draws, _cuts(draws, levels))
    for members in map(np.flatnonzero, (rare, ~rare)):
        # Of fewer than ten, one is for the test split and one for validation.
        draws[members[np.argsort(-draws[members])]] = 1 - (np.arange(len(members)) + 0.5) / max(len(members), 10)
    return assigned(draws, levels)


def _by_time(
    times: np.ndarray, request: np.ndarray, schema: Schema, settings: PrepareSettings, fold: int, share: float
) -> np.ndarray:
    firsts, dates = np.full(request.max() + 1, np.inf), schema.column(str(schema.time)).dates
    np.minimum.at(firsts, request, times)
    if given := read_cutoffs(settings.validation_from, settings.test_from, dates, settings.no_test):
        times_given = np.array(given) / (1e6 if dates else 1)
        start, end = times_given[0], np.nextafter(times.max(), np.inf) if settings.no_test else times_given[1]
        cuts = np.array([start - fold * (end - start), end - fold * (end - start), end])
    else:
        cuts = _cuts(firsts[request], _levels(fold, settings.no_test, share), "higher")
        if cuts[0] == cuts[1]:  # Coarse times, such as days, may put both cuts at one.
            cuts[0] = firsts[firsts < cuts[1]].max(initial=-np.inf)
    periods = np.array([TRAIN, VALIDATION, UNUSED, TEST], np.int8)
    split, own = (periods[np.searchsorted(cuts, time, side="right")] for time in (firsts[request], times))
    for code, name in ((TRAIN, "training"), (VALIDATION, "validation")):
        if not (split == code).any():
            raise QuorankError(f"splitting by {schema.time!r} leaves no {name} rows; use other times or --split random")
    # A group goes by its first row. Its rows past the next cut would have seen that split's.
    return np.where(split == own, split, UNUSED)
