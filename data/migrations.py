"""Older formats of prepared data and of the schema, brought up to date as they are read. Nothing is rewritten.

Formats 1 and 2 described a log by `fields` and a wide table by `table`, and gave a table's blocks a row for each row.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from .jagged import Jagged, list_lengths
from .requests import NUMBERS, RequestSet, feature_columns
from .schema import PACKED, Schema
from .transforms import Transform


def migrate_data(content: dict[str, Any]) -> dict[str, Any]:
    """Bring a manifest of data up from format 1 or 2, whose logs kept ties in file order and used the mixer."""
    options = content["options"] | {"ties": "file", "sampler": "mixer"}
    return content | {"request_schema": migrate_schema(content), "options": options}


def migrate_schema(content: dict[str, Any]) -> dict[str, Any]:
    """Make the schema that a manifest of data or of an export, at format 1 or 2, stands for."""
    return _table_schema(content["table"]) if content.get("table") else _log_schema(content)


def _log_schema(content: dict[str, Any]) -> dict[str, Any]:
    options = content.get("options", {})
    features = [
        field | {"scope": field["owner"].replace("context", "request"), "multi": field["kind"] == "multi"}
        for field in content["fields"]
    ]
    return {
        "features": features,
        "objectives": [{"label": (options.get("group") and options.get("label")) or "label", "loss": "listwise"}],
        "group": options.get("group"),
        "time": options.get("time", "timestamp"),
        "log": {
            "dates": content.get("dates"),
            "reading": options.get("time_format"),
            "where": options.get("where", ()),
            "simultaneous": False,
        },
        "listed": content.get("listed", {}),
        "edges": content.get("edges", {}),
    }


def _table_schema(table: dict[str, Any]) -> dict[str, Any]:
    features, knots = [], dict(table["knots"])
    for fitted in table["fitted"]:
        transform = Transform.model_validate(fitted["feature"])
        kind = "multi" if fitted["multi"] else "numeric" if transform.buckets else "categorical"
        feature = fitted | {"name": transform.name, "scope": "candidate", "kind": kind, "transform": transform}
        if transform.buckets and not fitted["derived"] and transform.source in knots:
            feature |= {"numbers": 1, "knots": knots.pop(transform.source)}
        features.append(feature)
    target = table["target"]
    return table | {"features": features, "objectives": [target | {"label": target["column"], "loss": target["task"]}]}


def migrate_block(block: pa.Table, schema: Schema) -> pa.Table:
    """Bring a block of any format to the current one."""
    if "first" in block.column_names:
        return _table_block(block, schema)
    # The events beside logged requests were stored without a context.
    for feature in schema.of("request"):
        if f"context.{feature.key}" not in block.column_names:
            lengths = list_lengths(block["items"])
            unknown = {feature.key: Jagged.singles(np.zeros(lengths.sum(), np.int32))}
            block = block.append_column(*feature_columns("request", unknown, lengths).popitem())
    return block


def _table_block(block: pa.Table, schema: Schema) -> pa.Table:
    values = {}
    for key, name in ((PACKED, "ids"), (NUMBERS, "numbers")):
        if len(cells := Jagged.from_arrow(block[name]).values):
            values[key] = cells.reshape(len(block), -1)
    for number, feature in enumerate(feature for feature in schema.features if feature.multi):
        values[feature.key] = Jagged.from_arrow(block[f"bag{number}"])
    sizes = np.diff(np.flatnonzero(np.asarray(block["first"])), append=len(block))
    return RequestSet.without_history(sizes, np.asarray(block["label"]), values).to_arrow()
