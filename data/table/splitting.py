"""Decide which of a table's rows train, validate and test. A request's rows always stay together."""

import numpy as np

from ..errors import QuorankError
from ..hashing import key_of, numbered, uniforms
from ..prepare.settings import PrepareSettings
from ..prepare.times import read_cutoff
from .schema import Schema
from .store import TEST, TRAIN, UNUSED, VALIDATION, Store

_HELD_OUT = 0.1
"""The share of each held-out split."""


def split_rows(store: Store, schema: Schema, settings: PrepareSettings, fold: int = 0) -> np.ndarray:
    """Fold k validates on the k-th share before the usual one. By time, the rows after it are not used."""
    request = store.read("request")
    if schema.split == "none":
        return np.full(len(request), TRAIN, np.int8)
    levels = 1 - _HELD_OUT * np.array([fold + 2, fold + 1, 1])
    if schema.split == "time":
        times = np.full(request.max() + 1, np.inf)
        np.minimum.at(times, request, own := store.column(schema, str(schema.time)))
        place = times[request]
        cuts = _time_cuts(place, levels, settings, schema.column(str(schema.time)).dates, fold)
        split = np.searchsorted(cuts, place, side="right")
        for code, name in ((0, "training"), (1, "validation")):
            if not (split == code).any():
                raise QuorankError(
                    f"splitting by {schema.time!r} leaves no {name} rows; use other times or --split random"
                )
        # A group goes by its first row. Its rows past the next cut would have seen that split's.
        split[split != np.searchsorted(cuts, own, side="right")] = 2
        return np.array([TRAIN, VALIDATION, UNUSED, TEST], np.int8)[split]
    units = request
    if settings.split_by:
        units = np.zeros(request.max() + 1, np.int64)
        units[request] = (own := numbered(store.read("unit"))[0])
        if ((units := units[request]) != own).any():
            raise QuorankError(f"a group holds several values of --split-by {settings.split_by}; leave one out")
    draws = uniforms(key_of(settings.seed, "split"), np.arange(units.max() + 1))
    place, cuts = draws[units], np.quantile(draws, levels)
    return np.array([TRAIN, VALIDATION, TRAIN, TEST], np.int8)[np.searchsorted(cuts, place, side="right")]


def _time_cuts(times: np.ndarray, levels: np.ndarray, settings: PrepareSettings, dates: bool, fold: int) -> np.ndarray:
    given = {"--validation-from": settings.validation_from, "--test-from": settings.test_from}
    if not any(given.values()):
        return np.quantile(times, levels, method="higher")
    if not all(given.values()):
        raise QuorankError("--validation-from and --test-from go together")
    start, end = (read_cutoff(str(text), dates, option) / (1e6 if dates else 1) for option, text in given.items())
    if start >= end:
        raise QuorankError("--validation-from must be earlier than --test-from")
    return np.array([start - fold * (end - start), end - fold * (end - start), end])
