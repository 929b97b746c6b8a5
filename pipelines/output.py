"""The Parquet file that a command writes from a model: whole or not at all, and never over a file of another kind."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.parquet as pq

from ..data.errors import QuorankError
from ..data.folders import replacing

if TYPE_CHECKING:
    from .runtime.world import World

Answer = Callable[[pa.Table], pa.Table]


@dataclass(frozen=True)
class Output:
    """This is one kind of output, whose files carry its mark."""

    mark: bytes
    name: str
    unmarked: Sequence[list[str]] = ()
    """The columns of the files that earlier releases wrote without a mark."""

    def require_replaceable(self, out: Path) -> None:
        """Refuse a path that holds anything but an earlier output of this kind."""
        if out.suffix != ".parquet":
            raise QuorankError(f"--out {out} must be a .parquet file")
        try:
            schema = pq.read_schema(out) if out.exists() else None
            ours = schema is None or schema.metadata == {b"quorank": self.mark} or schema.names in self.unmarked
        except (OSError, ValueError):
            ours = False
        if not ours:
            raise QuorankError(f"{out} exists and is not an earlier {self.name}; choose another --out")

    def write(
        self,
        out: Path,
        schema: pa.Schema,
        parts: Iterable[pa.Table],
        checked_tally: Callable[[], Counter[str]],
        rank: int = 0,
    ) -> Counter[str]:
        """Go through the parts, which rank 0 writes. Return the tally, which may still refuse the whole file."""
        with ExitStack() as stack:
            writer, schema = None, schema.with_metadata({b"quorank": self.mark})
            if rank == 0:
                writer = stack.enter_context(pq.ParquetWriter(stack.enter_context(replacing(out)), schema))
            for part in parts:
                if writer is not None:
                    writer.write_table(part)
            return checked_tally()


def in_shares(answer: Answer, world: World) -> Answer:
    """Let each rank answer a share of a table's rows, and give all ranks the answers in order."""

    def answer_all(rows: pa.Table) -> pa.Table:
        start, stop = (len(rows) * rank // world.ranks for rank in (world.rank, world.rank + 1))
        return pa.concat_tables(world.gather(answer(rows[start:stop])))

    return answer_all
