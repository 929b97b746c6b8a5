"""`quorank plan`: what a run would hold and send on a cluster that need not be present. Imports no torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pydantic import ByteSize

from ...data.catalogue import FOLDER as CATALOGUE
from ...data.dataset import Dataset
from ...data.errors import QuorankError
from ...data.schema import ITEM, PACKED, POPULARITY
from ...modules.embeddings.layout import Demand, FieldLayout, plan_layouts
from ...modules.embeddings.placement import RESERVED_SHARE, sharded_tables, sharding_type
from ...modules.settings import EmbeddingSettings
from ..settings import Cluster, Settings, Stage, settings_from, values_of
from .defaults import catalogue_defaults, with_defaults
from .dense_size import dense_weights
from .fields import demands_of
from .pace import REQUESTS_A_RANK, choose_pace

if TYPE_CHECKING:
    from .exchange_plan import StepPlan

_MAPPED_BYTES_PER_ITEM = 72
"""Counts 8, row assignments 16, and for one category an item: its cell 12 and its pools 36."""
_DEVICE_BYTES_PER_ITEM = 60
"""The same without the list of its pools, which only the mixer reads."""
_EXPORTED_BYTES_PER_ITEM = 44
"""The same without any pools, and about 8 for the compressed id map."""


class TablePlan(NamedTuple):
    """A table plan gives one table's shape, placement and memory."""

    table: str
    rows: int
    width: int
    placement: str
    bytes_per_device: int
    """Weights and optimizer state on the fullest device, and any running mean."""


def table_plans(
    layouts: Sequence[FieldLayout], settings: EmbeddingSettings, ranks: int, can_shard: bool, table_mean: bool = False
) -> list[TablePlan]:
    """Place every table on `ranks` ranks, and estimate its memory on the fullest device."""
    sharded, plans = sharded_tables(layouts, settings, ranks, can_shard), []
    for table in (table for layout in layouts for table in layout.tables):
        placement = sharding_type(table, ranks) if table in sharded else "replicated"
        held = table._replace(rows=-(-table.rows // ranks)) if placement == "row_wise" else table
        mean = 4 * held.rows * held.dim if table_mean else 0
        plans.append(TablePlan(table.name, table.rows, table.dim, placement, held.bytes + mean))
    return plans


class Footprint(NamedTuple):
    """A footprint adds up the memory and storage that one choice of tables needs."""

    tables: list[TablePlan]
    table_bytes: int
    id_bytes: int
    """On each GPU: the arrays that batches are gathered from."""
    dense_bytes: int
    """Dense weights, with their gradients and optimizer state."""
    steps: "list[StepPlan]"
    """One for each stage, unless there is one rank."""
    host_bytes: int
    """On each node: mapped id arrays, and the copy of the tables that a checkpoint is written from."""
    export_bytes: int
    problem: str | None
    """Why it will not fit."""

    @property
    def device_bytes(self) -> int:
        """Add up what the fullest GPU holds between steps."""
        return self.table_bytes + self.id_bytes + self.dense_bytes


class Plan(NamedTuple):
    """A plan compares the footprint of the configured tables with that of full ones."""

    ranks: int
    configured: Footprint
    full: Footprint
    """The same model without QR."""


def plan(data: str | Path | None, cluster: Cluster | None = None, settings: Settings | None = None) -> Plan:
    """Predict each rank's memory and exchange, for `data` or for `cluster.items` ids."""
    cluster, settings = cluster or Cluster(), settings or Settings()
    if data is None and cluster.items is None:
        raise QuorankError("give a prepared data set, or the number of ids with --items")
    demands, dataset = [Demand(ITEM, 1, 0)], None
    if data is not None:
        settings = with_defaults(dataset := Dataset(Path(data)), settings, cluster.items)
        demands = demands_of(dataset, settings)
    else:
        given = values_of(settings, only_given=True)
        settings = settings_from(catalogue_defaults(cluster.items or 0, 0, given) | given)
    if cluster.items is not None:
        item = Demand(ITEM, cluster.items, int(cluster.items * cluster.frequent_share))
        demands = [item if demand.name == ITEM else demand for demand in demands]
    tables = {name: {**table, "kind": "full"} for name, table in settings.embedding.tables.items()}
    full = settings.embedding.model_copy(update={"kind": "full", "memory": None, "tables": tables})
    layouts = (
        plan_layouts(demands, settings.model.dim, own, settings.base.table_mean) for own in (settings.embedding, full)
    )
    return Plan(cluster.ranks, *(_footprint(dataset, layout, settings, cluster) for layout in layouts))


def _footprint(data: Dataset | None, layouts: Sequence[FieldLayout], settings: Settings, cluster: Cluster) -> Footprint:
    mean = any(settings.of(stage).table_mean and settings.trains_tables(stage) for stage in settings.stages)
    tables = table_plans(layouts, settings.embedding, cluster.ranks, True, mean)
    in_tables = sum(table.bytes_per_device for table in tables)
    items = sum(layout.ids for layout in layouts if layout.name == ITEM or layout.linear)
    ids = _id_bytes(data, layouts) if data and not cluster.items else _DEVICE_BYTES_PER_ITEM * items
    # A weight has a gradient and two moments, and with a running mean two copies more.
    dense = 4 * (4 + 2 * settings.base.running_mean) * dense_weights(data and data.schema, settings, "base")
    steps = [_step(data, layouts, settings, stage, cluster) for stage in settings.stages if cluster.ranks > 1]
    sharded = sum(table.bytes_per_device for table in tables if table.placement != "replicated")
    host = _MAPPED_BYTES_PER_ITEM * items + in_tables + dense + (cluster.devices - 1) * sharded
    export = sum(layout.exported_bytes for layout in layouts) + _EXPORTED_BYTES_PER_ITEM * items
    problem = None
    if (device := in_tables + ids + dense) > (room := cluster.gpu_memory * (1 - RESERVED_SHARE)):
        problem = f"each GPU needs {size_text(device)} and has room for {size_text(room)}"
    elif cluster.host_memory and host > cluster.host_memory:
        problem = f"each node needs {size_text(host)} of host memory and has {size_text(cluster.host_memory)}"
    return Footprint(tables, in_tables, ids, dense, steps, host, export, problem)


def _id_bytes(data: Dataset, layouts: Sequence[FieldLayout]) -> int:
    """Add up the fields' row assignments, their counts and attributes, and the pools that negatives come from."""
    sizes = {Path(name): int(recorded.partition(":")[0]) for name, recorded in data.manifest.files.items()}
    fields = [PACKED if layout.members else ITEM if layout.name == POPULARITY else layout.name for layout in layouts]
    # A row assignment takes 8 bytes an index, as the counts do.
    total = sum(sizes[Path(CATALOGUE, f"{field}.counts.npy")] for field in fields)
    unread = ("of_item", "of_item_offsets") if data.manifest.options.get("sampler") == "fair" else ()
    for path, size in sizes.items():
        of_field = path.parent.name == CATALOGUE and path.suffix == ".npy" and path.stem.rpartition(".")[0] in fields
        of_pools = path.parent.name == "pools" and not data.manifest.logged and path.stem not in unread
        total += size if of_field or of_pools else 0
    return total


def _step(
    data: Dataset | None, layouts: Sequence[FieldLayout], settings: Settings, stage: Stage, cluster: Cluster
) -> "StepPlan":
    # It loads the loader, which a plan for one rank has no need of.
    from .exchange_plan import Batches, step_plan, touched_by_zipf

    ranks, size, batches, touched = cluster.ranks, settings.of(stage).batch_size, None, {}
    if data:
        size = choose_pace(data, settings, stage, ranks).batch_size
        batches = Batches(data, settings, stage, size, ranks)
    elif size == "auto":
        size = ranks * REQUESTS_A_RANK
    for layout in layouts:
        if batches and not (layout.name == ITEM and cluster.items):
            touched |= batches.touched(layout)
        else:
            touched |= touched_by_zipf(layout, settings, stage, size // ranks, batches and batches.known_items)
    return step_plan(
        layouts, settings, stage, size, ranks, touched, dense_weights(data and data.schema, settings, stage)
    )


def size_text(size: float) -> str:
    """Spell a number of bytes in a binary unit, such as MiB."""
    return ByteSize(size).human_readable(separator=" ")
