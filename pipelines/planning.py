"""`quorank plan`: what a model's tables would need on a cluster that need not be present. Imports no torch."""

from collections.abc import Sequence
from typing import NamedTuple

from ..modules.embeddings.layout import FieldLayout
from ..modules.embeddings.placement import sharded_tables, sharding_type
from ..modules.settings import EmbeddingSettings


class TablePlan(NamedTuple):
    table: str
    rows: int
    width: int
    placement: str
    bytes_per_device: int
    """Weights and optimizer state on the fullest device, and a replicated table's gradient."""


def table_plans(layouts: Sequence[FieldLayout], settings: EmbeddingSettings, ranks: int, can_shard: bool) -> list[TablePlan]:
    sharded, plans = sharded_tables(layouts, settings, ranks, can_shard), []
    for table in (table for layout in layouts for table in layout.tables):
        placement = sharding_type(table, ranks) if table in sharded else "replicated"
        held = table._replace(rows=-(-table.rows // ranks)) if placement == "row_wise" else table
        # DDP keeps a dense gradient and its own copy of it.
        gradients = 2 * 4 * table.rows * table.dim if placement == "replicated" and ranks > 1 else 0
        plans.append(TablePlan(table.name, table.rows, table.dim, placement, held.bytes + gradients))
    return plans
