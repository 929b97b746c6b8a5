"""Decide which of a table's rows train, validate and test. A request's rows always stay together."""

import numpy as np

from ...dataset import FINAL, TEST, TRAIN, UNUSED, VALIDATION
from ...errors import QuorankError
from ...features.store import ColumnStore
from ...hashing import key_of, numbered, uniforms
from ...io.times import read_cutoffs
from ...schema import Schema
from ..settings import PrepareSettings

_HELD_OUT = 0.1
"""The share of each held-out split."""


def split_rows(store: ColumnStore, schema: Schema, settings: PrepareSettings, fold: int = 0) -> np.ndarray:
    """Assign each row to a split.

    Fold k validates on the k-th share before the usual one. By time, the rows after it are not used.
    """
    if fold == FINAL:
        return np.where((usual := store.read("split")) == VALIDATION, TRAIN, usual)
    request = store.read("request")
    if schema.split == "none":
        return np.full(len(request), TRAIN, np.int8)
    levels = 1 - _HELD_OUT * np.array([fold + 2, fold + 1, 1])
    if schema.split == "time":
        return _by_time(store.column(schema, str(schema.time)), request, levels, schema, settings, fold)
    units = request
    if settings.split_by:
        units = np.zeros(request.max() + 1, np.int64)
        units[request] = (own := numbered(store.read("unit"))[0])
        if ((units := units[request]) != own).any():
            raise QuorankError(f"a group holds several values of --split-by {settings.split_by}; leave one out")
    draws = uniforms(key_of(settings.seed, "split"), np.arange(units.max() + 1))
    positions, cuts = draws[units], np.quantile(draws, levels)
    return np.array([TRAIN, VALIDATION, TRAIN, TEST], np.int8)[np.searchsorted(cuts, positions, side="right")]


def _by_time(
    times: np.ndarray, request: np.ndarray, levels: np.ndarray, schema: Schema, settings: PrepareSettings, fold: int
) -> np.ndarray:
    firsts, dates = np.full(request.max() + 1, np.inf), schema.column(str(schema.time)).dates
    np.minimum.at(firsts, request, times)
    if given := read_cutoffs(settings.validation_from, settings.test_from, dates):
        start, end = np.array(given) / (1e6 if dates else 1)
        cuts = np.array([start - fold * (end - start), end - fold * (end - start), end])
    else:
        cuts = np.quantile(firsts[request], levels, method="higher")
    periods = np.array([TRAIN, VALIDATION, UNUSED, TEST], np.int8)
    split, own = (periods[np.searchsorted(cuts, time, side="right")] for time in (firsts[request], times))
    for code, name in ((TRAIN, "training"), (VALIDATION, "validation")):
        if not (split == code).any():
            raise QuorankError(f"splitting by {schema.time!r} leaves no {name} rows; use other times or --split random")
    # A group goes by its first row. Its rows past the next cut would have seen that split's.
    return np.where(split == own, split, UNUSED)
