"""Do the work of the requests that wait in one call. None waits for another to come."""

import asyncio
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor
from typing import Any, Generic, NamedTuple, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class _Job(NamedTuple):
    item: Any
    kind: Hashable
    size: int
    answer: asyncio.Future[Any]


class Batcher(Generic[Item, Result]):
    """A batcher gives `work` the items that have come since its last call. An item's failure is its own."""

    def __init__(
        self, work: Callable[[Sequence[Item]], Sequence[Result | Exception]], room: int, threads: Executor | None
    ) -> None:
        """A batch is padded to its largest item, and must then fit the `room`.

        With no `threads`, the event loop does the work itself, which is quicker if that is brief.
        """
        self._work, self._room, self._threads = work, room, threads
        self._waiting: deque[_Job] = deque()
        self._working: asyncio.Task[None] | None = None

    def __call__(self, item: Item, size: int, kind: Hashable = None) -> asyncio.Future[Result]:
        """Queue an item. Only those of one `kind` share a batch."""
        loop = asyncio.get_running_loop()
        self._waiting.append(job := _Job(item, kind, size, loop.create_future()))
        if self._working is None:
            self._working = loop.create_task(self._drain())
        return job.answer

    async def _drain(self) -> None:
        while self._waiting:
            jobs = self._next_batch()
            items = [job.item for job in jobs]
            if self._threads is None:
                results = self._results(items)
            else:
                results = await asyncio.get_running_loop().run_in_executor(self._threads, self._results, items)
            for job, result in zip(jobs, results, strict=True):
                if job.answer.cancelled():
                    continue
                if isinstance(result, Exception):
                    job.answer.set_exception(result)
                else:
                    job.answer.set_result(result)
            # The answers go out before the next batch is begun.
            await asyncio.sleep(0)
        self._working = None

    def _next_batch(self) -> list[_Job]:
        """It begins with the oldest job, so none starves."""
        jobs, others = [self._waiting.popleft()], deque[_Job]()
        widest = jobs[0].size
        for job in self._waiting:
            if job.kind == jobs[0].kind and (len(jobs) + 1) * max(widest, job.size) <= self._room:
                jobs.append(job)
                widest = max(widest, job.size)
            else:
                others.append(job)
        self._waiting = others
        return jobs

    def _results(self, items: Sequence[Item]) -> Sequence[Result | Exception]:
        try:
            return self._work(items)
        except Exception as error:
            return [error] if len(items) == 1 else [self._results([item])[0] for item in items]
