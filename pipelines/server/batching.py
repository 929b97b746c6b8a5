"""Do the work of the requests that wait in one call. None waits for another to come."""

import asyncio
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_WORTH_A_THREAD = 4


class _Job(NamedTuple):
    item: Any
    kind: Hashable
    size: int
    answer: asyncio.Future[Any]


class Batcher(Generic[Item, Result]):
    """A batcher gives `work` the items that have come since its last call. An item's failure is its own."""

    def __init__(
        self,
        work: Callable[[Sequence[Item]], Sequence[Result | Exception]],
        room: int,
        threads: Executor,
        at_once: int = 1,
        brief: bool = False,
    ) -> None:
        """A batch is padded to its largest item, and must then fit the `room`. The `threads` get `at_once` batches.

        If the work is `brief`, the event loop itself does a batch that is too small to be worth handing over, or that
        finds no thread free.
        """
        self._work, self._room, self._threads, self._at_once, self._brief = work, room, threads, at_once, brief
        self._waiting: deque[_Job] = deque()
        self._running: set[asyncio.Future[Any]] = set()
        self._draining: asyncio.Task[None] | None = None

    def __call__(self, item: Item, size: int, kind: Hashable = None) -> asyncio.Future[Result]:
        """Queue an item. Only those of one `kind` share a batch."""
        loop = asyncio.get_running_loop()
        self._waiting.append(job := _Job(item, kind, size, loop.create_future()))
        if self._draining is None:
            self._draining = loop.create_task(self._drain())
        return job.answer

    async def _drain(self) -> None:
        while self._waiting:
            free = len(self._running) < self._at_once
            if not (free or self._brief):
                await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
                continue
            jobs = self._next_batch()
            items = [job.item for job in jobs]
            if self._brief and (not free or len(jobs) < _WORTH_A_THREAD):
                _answer(jobs, self._results(items))
            else:
                self._running.add(running := asyncio.wrap_future(self._threads.submit(self._results, items)))
                running.add_done_callback(partial(self._finish, jobs))
            # The answers go out before the next batch is begun.
            await asyncio.sleep(0)
        self._draining = None

    def _finish(self, jobs: list[_Job], running: asyncio.Future[Any]) -> None:
        self._running.remove(running)
        _answer(jobs, running.result())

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


def _answer(jobs: Sequence[_Job], results: Sequence[Any]) -> None:
    for job, result in zip(jobs, results, strict=True):
        if job.answer.cancelled():
            continue
        if isinstance(result, Exception):
            job.answer.set_exception(result)
        else:
            job.answer.set_result(result)
