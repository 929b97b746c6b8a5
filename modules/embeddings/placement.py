"""Whether a table is sharded or replicated. Imports no torch."""

from collections.abc import Sequence
from importlib.util import find_spec

from ...data.errors import QuorankError
from ..settings import EmbeddingSettings
from .layout import FieldLayout, Table

REPLICATE_UP_TO = 8 << 20
"""This is in bytes. Every rank gets the gradient of every touched row, which is cheap only in a small table."""
RESERVED_SHARE = 0.15
"""This share of each device's memory is kept for the dense model and activations."""
INSTALL_TORCHREC = (
    "install it with `pip install torchrec==1.8.0 fbgemm-gpu==1.8.0` on GPU nodes, or on CPUs with `pip install "
    "fbgemm-gpu-cpu==1.8.0 tensordict torchmetrics==1.0.3 pyre-extensions && pip install --no-deps torchrec==1.8.0`"
)


def has_torchrec() -> bool:
    """Return whether TorchRec and FBGEMM are installed, without importing them."""
    return find_spec("torchrec") is not None and find_spec("fbgemm_gpu") is not None


def sharding_type(table: Table, ranks: int) -> str:
    """Choose row-wise sharding, unless there is one rank or the table is so short that a rank would get no rows."""
    return "row_wise" if ranks > 1 and (ranks - 1) * -(-table.rows // ranks) < table.rows else "table_wise"


def sharded_tables(
    layouts: Sequence[FieldLayout], settings: EmbeddingSettings, ranks: int, can_shard: bool
) -> list[Table]:
    """Return the tables to shard. Under `auto` these are the large ones, if there are several ranks."""
    sharded = []
    for layout in layouts:
        placement = settings.of(layout.name).placement
        if placement == "sharded" and not can_shard:
            raise QuorankError(f"embedding.placement sharded needs TorchRec; {INSTALL_TORCHREC}")
        for table in layout.tables:
            if placement == "sharded" or (
                placement == "auto" and can_shard and ranks > 1 and table.bytes > REPLICATE_UP_TO
            ):
                sharded.append(table)
    return sharded
