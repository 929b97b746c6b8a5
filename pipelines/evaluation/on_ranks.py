"""What every rank runs during `quorank evaluate`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import torch

from ...data.batch import Batch
from ...data.dataset import Split
from ...data.encoding import SOURCE, RequestEncoder, RequestFile, chunks, require_known_ids, share_of
from ...data.errors import QuorankError
from ...data.io.cells import category_text
from ...data.io.listing import shown
from ...data.loading.pools import Pools
from ...data.loading.sampler import Sampler, Strategy
from ...data.loading.similarity import neighbours
from ...data.requests import MAX_SOURCES, Requests
from ...data.schema import ITEM
from ...data.settings import TextFormat
from ...modules.metrics import METRICS, rankable
from ...modules.model import RankingModel, positions_per_batch
from ..runs.building import best_models
from ..runs.run import Run
from ..runtime.world import World
from ..scoring import batched, evaluating, held_out, metrics_of
from ..table_scoring import require_finite
from .results import ADAPTED, BASE, GAIN, NO_HISTORY, POPULARITY, Evaluation, Sums

_ALL = ("", "all")
_POPULARITY_BANDS = {0: "0", 1: "1-9", 10: "10-99", 100: "100-999", 1000: "1,000+"}
_HISTORY_BANDS = {0: "0", 1: "1-4", 5: "5-19", 20: "20-99", 100: "100+"}
_UNSEEN = {"popularity": Strategy.POPULARITY, "uniform": Strategy.UNIFORM, "item-to-item": Strategy.ITEM_TO_ITEM}
SLICE_KINDS = ("candidate source", "training events of the positive", "history length")


def evaluate_on_ranks(
    world: World, folder: Path, split: Split, file: str | Path | None, text: TextFormat | None
) -> Evaluation:
    run = Run.open(folder)
    judge = _Judge(run, world)
    on = shown(file or split)
    sums, skipped = judge.add_up(_from_file(run, world, file, text) if file else _from_split(run, world, split))
    if _ALL not in sums.by_slice:
        raise QuorankError(f"there is no request with both a positive and a negative in {on}")
    floors = {label: floor for bands in (_POPULARITY_BANDS, _HISTORY_BANDS) for floor, label in bands.items()}
    labels = sorted(sums.by_slice, key=lambda key: (floors.get(key[1], 0), key[1]))
    slices = {kind: {label: sums.scores((k, label)) for k, label in labels if k == kind} for kind in SLICE_KINDS}

    samplers = {}
    for name, strategy in {} if file else _UNSEEN.items():
        table = neighbours(run.data) if strategy == Strategy.ITEM_TO_ITEM else None
        sampler = Sampler(Pools.read(run.data.folder / "pools"), run.settings.data.negatives, strategy, table)
        resampled, _ = judge.add_up(held_out(run, world, split, run.settings.validation.max_requests, sampler))
        if _ALL in resampled.by_slice:
            samplers[name] = resampled.scores(_ALL)
    return Evaluation(**dict(sums.scores(_ALL)), on=on, skipped=skipped, slices=slices, samplers=samplers)


def _from_split(run: Run, world: World, split: Split) -> Iterator[Requests]:
    names = np.array(run.data.manifest.sources)
    return (replace(part, source=names[part.source]) for part in held_out(run, world, split))


def _from_file(run: Run, world: World, file: str | Path, text: TextFormat | None) -> Iterator[Requests]:
    """Every rank reads the file and takes its share of each chunk, so that all take the same number of steps."""
    history = run.settings.data.max_history
    encoder = RequestEncoder(run.data.catalogue, [layout.name for layout in run.manifest.layouts], history)
    sources: set[str] = set()
    for batch in RequestFile(file, encoder, labelled=True, text=text):
        for chunk in chunks(batch, history, world.ranks * positions_per_batch(world.device)):
            mine = share_of(chunk, world.rank, world.ranks)
            names = np.full(len(mine), "all")
            if SOURCE in mine.column_names:
                names = np.array(category_text(mine[SOURCE], "column 'source'").fill_null("none").to_pylist(), str)
                sources.update(names)
            if len(sources) > MAX_SOURCES:
                raise QuorankError(
                    f"{shown(file)}: column 'source' has over {MAX_SOURCES} values to slice by; rename it"
                )
            yield replace(encoder(mine), source=names)
    require_known_ids(sum(world.gather(encoder.tally), Counter[str]()), file)


def _band(values: np.ndarray, bands: dict[int, str]) -> np.ndarray:
    return np.array(list(bands.values()))[np.searchsorted(list(bands), values, side="right") - 1]


class _Judge:
    def __init__(self, run: Run, world: World) -> None:
        self._run, self._world = run, world
        self._models = cast(dict[str, list[RankingModel]], best_models(run, world))
        controls = [name + NO_HISTORY for name in self._models]
        self._systems = [POPULARITY, *self._models, *[GAIN] * (len(self._models) == 2), *controls]

    def _metrics(self, requests: Requests, batch: Batch) -> np.ndarray:
        counts = self._run.data.catalogue.counts(ITEM)[requests.candidates]
        metrics = {POPULARITY: metrics_of(torch.from_numpy(counts).to(self._world.device), batch)}
        forgotten = batch._replace(buckets=[], readout=torch.zeros_like(batch.readout))
        for name, members in self._models.items():
            with evaluating(*members):
                embedded = [model.embed(batch) for model in members]
                for system, shown_batch in ((name, batch), (name + NO_HISTORY, forgotten)):
                    scores = [m.score(e, shown_batch, name == ADAPTED) for m, e in zip(members, embedded, strict=True)]
                    metrics[system] = metrics_of(torch.stack(scores).mean(0), batch)
        if GAIN in self._systems:
            metrics[GAIN] = metrics[ADAPTED] - metrics[BASE]
        return torch.stack([metrics[system] for system in self._systems], 1).cpu().numpy()

    def add_up(self, stream: Iterable[Requests]) -> tuple[Sums, int]:
        """Return the sums over all ranks, and the number of requests that could not be ranked."""
        sums, skipped = Sums(self._systems, METRICS), 0
        for requests, batch in batched(self._run, self._world, stream):
            usable = rankable(batch.labels, batch.mask).cpu().numpy()
            values = self._metrics(requests, batch)[usable]
            skipped += int((~usable).sum())
            positive = requests.candidates[np.arange(len(requests)), requests.labels.argmax(1)]
            popularity = _band(self._run.data.catalogue.counts(ITEM)[positive], _POPULARITY_BANDS)
            labels = (requests.source, popularity, _band(requests.past_events, _HISTORY_BANDS))
            sums.add(values, _ALL[0], np.full(len(values), _ALL[1]))
            for kind, label in zip(SLICE_KINDS, labels, strict=True):
                sums.add(values, kind, label[usable])
        merged = sums.merge(self._world.gather(sums))
        require_finite(torch.from_numpy(merged.by_slice.get(_ALL, np.zeros(0))))
        return merged, sum(self._world.gather(skipped))
