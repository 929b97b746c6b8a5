"""`quorank rank`: stream a file of requests through an exported model."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ..data.encoding import CANDIDATES, USER_ID, RequestFile, require_known_ids, share_of
from ..data.errors import QuorankError
from ..data.folders import replacing
from ..data.settings import TextFormat
from .ranker import Ranker
from .runtime.launch import check_devices, launch
from .runtime.world import World
from .serving.manifest import ExportManifest
from .settings import TrainerSettings
from .table_ranker import TableRanker

_RANKED = [USER_ID, CANDIDATES, "scores", "ranked"]
_SCORED = {b"quorank": b"scores"}


def rank(
    model: str | Path,
    requests: str | Path,
    out: str | Path,
    adapter: bool = True,
    devices: int | None = None,
    text: TextFormat | None = None,
) -> Counter[str]:
    """Write a row for each request or table row to the Parquet file `out`. Return counts of them and of fallbacks."""
    _require_replaceable(Path(out))
    work = "rank_on_ranks"
    if ExportManifest.read(Path(model)).table:
        # Reading and encoding the rows takes longer than scoring them, so one rank does it all.
        if check_devices(devices):
            raise QuorankError("a wide table is scored by one task; start only one")
        work, devices = "score_rows", 1
    return launch(f"{__name__}:{work}", (model, requests, Path(out), adapter, text), devices, TrainerSettings())


def _require_replaceable(out: Path) -> None:
    """Only an earlier output of `rank` may be replaced."""
    if out.suffix != ".parquet":
        raise QuorankError(f"--out {out} must be a .parquet file")
    try:
        schema = pq.read_schema(out) if out.exists() else None
        ours = schema is None or schema.metadata == _SCORED or schema.names in (_RANKED, _RANKED[1:])
    except (OSError, ValueError):
        ours = False
    if not ours:
        raise QuorankError(f"{out} exists and is not an earlier ranking; choose another --out")


def rank_on_ranks(
    world: World, model: str | Path, requests: str | Path, out: Path, adapter: bool, text: TextFormat | None
) -> Counter[str]:
    """Each rank holds the whole model and scores its share of every batch. Rank 0 puts the shares back in order."""
    ranker = Ranker.load(model, world.device)
    file = RequestFile(requests, ranker.encoder, labelled=False, text=text)
    schema = ranker.rank_table(file.empty).schema
    out.parent.mkdir(parents=True, exist_ok=True)
    with world.scratch(out.parent, ".quorank-rank-") as scratch:
        with pa.ipc.new_stream(str(scratch / str(world.rank)), schema) as shares:
            for batch in file:
                ranked = ranker.rank_table(share_of(batch, world.rank, world.ranks), adapter)
                shares.write_batch(
                    pa.record_batch([column.combine_chunks() for column in ranked.columns], schema=schema)
                )
        tally = sum(world.gather(ranker.tally), Counter[str]())
        if world.rank == 0:
            require_known_ids(tally, requests)
            with replacing(out) as draft, pq.ParquetWriter(draft, schema) as writer:
                for batches in zip(*(_batches(scratch / str(rank)) for rank in range(world.ranks)), strict=True):
                    writer.write_table(pa.Table.from_batches(batches))
    return tally


def score_rows(
    world: World, model: str | Path, rows: str | Path, out: Path, adapter: bool, text: TextFormat | None
) -> Counter[str]:
    ranker = TableRanker.load(model, world.device)
    parts = ranker.score_file(rows, text, adapter)
    with replacing(out) as draft, pq.ParquetWriter(draft, next(parts).schema.with_metadata(_SCORED)) as writer:
        for part in parts:
            writer.write_table(part)
    return ranker.tally


def _batches(path: Path) -> Iterator[pa.RecordBatch]:
    with pa.ipc.open_stream(str(path)) as reader:
        yield from reader
