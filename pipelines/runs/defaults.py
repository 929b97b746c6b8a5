"""The defaults that suit a kind of data: a wide table, logged requests, or a log alone. Imports no torch."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...data.dataset import Dataset
from ...data.errors import QuorankError
from ...data.schema import ITEM, Schema
from ...modules.registry import SPARSE_INTERACTIONS
from ...modules.spec import interaction_of
from ..settings import Settings, Stage, settings_from, values_of

_DEFAULTS = values_of(Settings())
_TABLE_DEFAULTS = {
    "embedding.threshold": 100_000,
    "embedding.damping": 1.0,
    "data.hide_rare": 0.0,
    "base.running_mean": True,
}
_TRAFFIC_DEFAULTS = {
    "model.interaction": "attention",
    "model.dim": 32,
    "data.hide_rare": 300.0,
    "base.running_mean": True,
    "adapter.running_mean": True,
}
_CATALOGUE_DEFAULTS = {
    "data.shared_negatives": 1024,
    "model.dim": 128,
    "base.weight_decay": 0.1,
    "base.min_gain": 5e-4,
    "adapter.patches": "generated",
    "adapter.running_mean": True,
    "adapter.min_gain": 1e-3,
    "adapter.patience": 2,
    "base.table_mean": True,
    "base.running_mean": True,
}
_TABLE_RATES = {"base": {"learning_rate": 3e-3, "table_learning_rate": 0.075}, "adapter": {}}
_TRAFFIC_RATES = {"learning_rate": 2e-3, "table_learning_rate": 0.01}
_CATALOGUE_RATES = {"base": {"table_learning_rate": 0.1}, "adapter": {"learning_rate": 6e-3}}
_SPARSE = 14
"""Events an item, at and below which a log gets the most restraint."""
_MOST_ITEMS_IN_FULL = 20_000_000
"""Learned partitions train a full table, which for so many items takes 20 GB with its running mean."""
_OF_ARBITRARY_QR = ("combine", "partition", "parts", "own_rows", "own_events", "group")
_OF_THE_PAPERS_ADAPTER = {f"adapter.{name}" for name in ("summary", "film", "patches", "slots")}
_OF_HISTORIES = ("model.", "data.max_history", "data.negatives", "data.shared_negatives", "embedding.order")
_OF_DENSE_INTERACTIONS = ("model.dim", "model.head_hidden", "model.hidden", "model.members", "model.dropout")


def _adapter_form(given: Mapping[str, Any]) -> dict[str, Any]:
    """A setting that only the paper's adapter has asks for that one."""
    return {} if given.keys() & _OF_THE_PAPERS_ADAPTER else {"adapter.form": "rivals"}


def _traffic_defaults(schema: Schema, given: Mapping[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {} if schema.has_rivals else {"adapter.max_epochs": 0}
    if given.get("base.train_on") == "events" or schema.statistics is None:
        return defaults
    defaults |= _adapter_form(given) | {"model.statistics": True}
    if given.keys() & {"model.head", "model.interaction"} and given.get("model.interaction") != "attention":
        return defaults
    return defaults | _TRAFFIC_DEFAULTS


def _by_density(items: int, events: int) -> dict[str, Any]:
    """The fewer events an item has, the more a model must be restrained, and the less attention has to learn from."""
    events_an_item = max(events / max(items, 1), _SPARSE)
    dense = events_an_item >= 5 * _SPARSE
    return {
        "model.encoder": "hybrid" if dense else "residual",
        "model.dropout": round(max(0.5 - 0.1 * math.log(events_an_item / _SPARSE), 0.2), 2),
        "model.item_l2": float(f"{0.7 * _SPARSE / events_an_item:.2g}"),
        "data.max_history": 100 if dense else 50,
    }


def catalogue_defaults(items: int, events: int, given: Mapping[str, Any]) -> dict[str, Any]:
    """Train for the whole catalogue, unless a setting asks for a head or a loss that is made for short lists."""
    own_head = "model.head" in given or given.get("model.interaction", "auto") not in ("auto", "dot")
    for_lists = own_head or given.get("model.loss", "softmax") != "softmax" or given.get("adapter.schedule") == "joint"
    if not given.get("data.shared_negatives", not for_lists):
        return {}
    defaults = _CATALOGUE_DEFAULTS | _by_density(items, events) | ({} if own_head else {"model.interaction": "dot"})
    if "adapter.slots" in given:
        del defaults["adapter.patches"]
    if any(f"embedding.{table}{name}" in given for table in ("", f"tables.{ITEM}.") for name in _OF_ARBITRARY_QR):
        return defaults
    # The members of an ensemble are several tables, which one set of codes cannot stand for.
    ensemble = "snapshots" in (given.get("base.average"), given.get("adapter.average"))
    return defaults | ({} if ensemble or items > _MOST_ITEMS_IN_FULL else {"embedding.order": "learned"})


def usual_rates(data: Dataset, settings: Settings, stage: Stage) -> Mapping[str, float]:
    """Return the learning rates that this kind of data has of its own, at the usual batch.

    They are not filled into the settings, where `auto` must still tell them from the user's, which never scale.
    """
    if not data.schema.has_history:
        return _TABLE_RATES[stage]
    if not data.manifest.logged:
        return _CATALOGUE_RATES[stage] if settings.data.shared_negatives else {}
    on_traffic = settings.base.train_on != "events" and data.schema.statistics is not None
    return _TRAFFIC_RATES if on_traffic and settings.model.interaction == "attention" else {}


def with_defaults(data: Dataset, given: Settings, items: int | None = None) -> Settings:
    """Fill in the defaults that suit the data, and refuse the settings that would have no effect on it.

    `items` stands in for its number of items.
    """
    schema, values = data.schema, values_of(given, True)
    changed = {name for name, value in values_of(given).items() if value != _DEFAULTS.get(name)}
    if schema.has_history and "table.model" in values and not values.keys() & {"model.head", "model.interaction"}:
        given = settings_from(values := values | {"model.interaction": given.table.model})
    if data.manifest.logged:
        given = settings_from(values := _traffic_defaults(schema, values) | values)
    elif schema.has_history:
        items = items or int(np.count_nonzero(data.catalogue.counts(ITEM)))
        given = settings_from(
            values := catalogue_defaults(items, data.manifest.report.training_events, values) | values
        )
    interaction = interaction_of(schema, given.model, given.table)
    sparse = interaction in SPARSE_INTERACTIONS
    for name in sorted(changed):
        if name.startswith("table.") and not sparse:
            raise QuorankError(
                f"{name} does not apply to the interaction {interaction}; set model.interaction dsn or linear"
            )
        if name in ("table.l2", "table.deep_l2") and schema.has_history:
            raise QuorankError(f"{name} is for a wide table's features; on a log, data.hide_rare restrains rare ids")
        needed = name == "model.interaction" or (name in _OF_DENSE_INTERACTIONS and not sparse)
        if name.startswith(_OF_HISTORIES) and not (schema.has_history or needed):
            raise QuorankError(
                f"{name} does not apply to {data.folder}, which is a wide table; see the settings table.*"
            )
    if schema.has_history:
        return given
    adapts = (schema.group is not None and interaction != "linear") or "adapter.max_epochs" in changed
    values = _adapter_form(values) | values if schema.group else values
    return settings_from(_TABLE_DEFAULTS | values | ({} if adapts else {"adapter.max_epochs": 0}))
