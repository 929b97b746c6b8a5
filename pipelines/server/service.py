"""What a server does, apart from HTTP: it queues the work, stores events, and swaps models."""

import asyncio
import gc
import logging
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import pyarrow as pa

from ...data.drafts import no_room
from ...data.errors import QuorankError
from ...data.featurizer.histories import HISTORY
from ...data.io.cells import CANDIDATES
from ...data.io.posted import PostedWriter, posted_folder
from ...data.threads import thread_limit
from ..model_source import ModelSource
from .batching import Batcher
from .bodies import EVENTS, ROWS, Body, Refusal
from .metrics import Metrics
from .served_model import POST_EVENTS, ServedModel
from .settings import MAX_LISTED, ServerSettings

_BRIEF, _LONG = 512, 2048
"""The candidates of a batch. The event loop may score a brief one itself, but never a larger request."""
_LEAST_SIZE = 32
_WATCH_SECONDS = 1.0
_log = logging.getLogger("quorank.serve")

Job = tuple[ServedModel, Body]


class Service:
    """A service answers with the model that was current when a request came."""

    def __init__(self, source: ModelSource, settings: ServerSettings) -> None:
        self._source, self._settings = source, settings
        source.manifest()
        self._writer = self._open_writer()
        try:
            self._seen = _signature(source.folder)
            self.model = ServedModel(source, settings)
            self.model.warm_up(recommending=False)
        except BaseException:
            self._close_writer()
            raise
        self.refused: str | None = None
        """Why the export that is now at the model's path is not served."""
        self.metrics = Metrics(lambda: (self.model.version, self.model.ranker.tally))
        cores = thread_limit()
        # A model runs without Python's lock, so a further core can score while the event loop reads and answers.
        self._scoring, self._storing = ThreadPoolExecutor(3 * cores), ThreadPoolExecutor(1)
        self._brief = Batcher(self._rank, _BRIEF, self._scoring, cores - 1, brief=True)
        self._long = Batcher(self._rank, _LONG, self._scoring, cores)
        self._recommending = Batcher(self._recommend, _LONG, self._scoring)
        self._posting = Batcher(self._store, MAX_LISTED, self._storing)
        self._swapping, self._adding = asyncio.Lock(), threading.Lock()
        self._reloads, self._retired = 0, False
        self._missed: list[pa.Table] | None = None
        """While another model is being loaded, the events that are stored meanwhile."""

    def _open_writer(self) -> PostedWriter | None:
        settings = self._settings
        if settings.log is None:
            if settings.posted is not None:
                raise QuorankError("--posted stores the events that are added to a log; give that with --log")
            return None
        folder = posted_folder(settings.log, settings.posted)
        if folder and (log := Path(settings.log)).exists() and folder.resolve().is_relative_to(log.resolve()):
            raise QuorankError(f"--posted {folder} is within --log, which is never changed; choose a folder beside it")
        return None if folder is None else PostedWriter(folder)

    def _close_writer(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def close(self) -> None:
        """Finish the work that has begun, and give up the folder of events."""
        self._scoring.shutdown()
        self._storing.shutdown()
        self._close_writer()

    def rank(self, model: ServedModel, body: Body) -> asyncio.Future[Body]:
        """Queue a request to rank."""
        size = max(len(body[CANDIDATES if CANDIDATES in body else ROWS]), len(body.get(HISTORY, ())) // 8, _LEAST_SIZE)
        kind = model, repr(model.options(body, "adapter", "blend"))
        return (self._brief if size <= _BRIEF else self._long)((model, body), size, kind)

    def recommend(self, model: ServedModel, body: Body) -> asyncio.Future[Body]:
        """Queue a request for recommendations."""
        kind = model, repr(model.options(body, "top", "keep_seen", "adapter", "exact"))
        return self._recommending((model, body), _LEAST_SIZE, kind)

    def post(self, model: ServedModel, body: Body) -> asyncio.Future[Body]:
        """Queue events. They are answered once they are on the disk, and requests see them."""
        return self._posting((model, body), len(body[EVENTS]), model)

    def _rank(self, jobs: Sequence[Job]) -> Sequence[Body | Exception]:
        self.metrics.batches.observe(len(jobs))
        return jobs[0][0].rank([body for _, body in jobs])

    def _recommend(self, jobs: Sequence[Job]) -> Sequence[Body]:
        self.metrics.batches.observe(len(jobs))
        return jobs[0][0].recommend([body for _, body in jobs])

    def _store(self, jobs: Sequence[Job]) -> Sequence[Body]:
        """The posts that wait share one write to the disk. Nothing is stored that the model could not read."""
        if self._writer is None:
            raise Refusal(503, f"--log is a glob or a URI, so {POST_EVENTS} needs a folder; restart with --posted")
        tables = [model.table(body) for model, body in jobs]
        if len(table := pa.concat_tables(tables)):
            with self._adding:
                encoded = self.model.encoded(table)
                try:
                    self._writer.append(table)
                except (OSError, QuorankError) as error:
                    message = f"the events were not stored in {self._writer.folder}: {no_room(error) or error}"
                    _log.error(message)
                    raise Refusal(503, message) from error
                if self._missed is not None:
                    self._missed.append(table)
                self.metrics.count_events(len(table), self.model.add(encoded))
        return [{"stored": len(own)} for own in tables]

    async def reload(self) -> None:
        """Serve the export that is now at the model's path, or else say why not in `refused`."""
        begun = self._reloads
        async with self._swapping:
            # Calls that have waited together share one load.
            if self._reloads > begun:
                return
            self._reloads += 1
            self._seen = await asyncio.to_thread(_signature, self._source.folder)
            await asyncio.to_thread(self._swap)

    async def watch(self) -> None:
        """Reload whenever the files at the model's path have changed and then stayed as they are."""
        last = self._seen
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if self._retired:
                self._retired = False
                gc.collect()  # The parts of the old model refer to each other.
            before, last = last, await asyncio.to_thread(_signature, self._source.folder)
            if before == last != self._seen:
                await self.reload()

    def _swap(self) -> None:
        with self._adding:
            self._missed = missed = []
        try:
            new = ServedModel(self._source, self._settings)
            new.take_over_from(self.model)
            new.warm_up(self.model.has_recommended)
            with self._adding:
                # Those that it has also read from their file are dropped as copies.
                for _, tables in groupby(missed, lambda table: table.schema):
                    new.add(new.encoded(pa.concat_tables(tables)))
                self.model, self.refused, self._retired = new, None, True
            _log.info("Now serving %s, version %s", new.folder, new.version)
        except Exception as error:
            self.refused = str(error) or type(error).__name__
            expected = isinstance(error, QuorankError | OSError)
            _log.error("Still serving version %s: %s", self.model.version, self.refused, exc_info=not expected)
        finally:
            with self._adding:
                self._missed = None
        self.metrics.swaps.labels("refused" if self.refused else "done").inc()


def _signature(folder: Path) -> list[tuple[str, tuple[int, ...]]]:
    """This changes when a link is pointed elsewhere, a folder is renamed into place, or a file is written.

    It also does for a change of mode or owner, which may mend a file that could not be read, or spoil a load.
    """
    files = []
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                own = Path(parent, name).stat()
                files.append((f"{parent}/{name}", (own.st_ino, own.st_size, own.st_mtime_ns, own.st_ctime_ns)))
    return sorted(files)
