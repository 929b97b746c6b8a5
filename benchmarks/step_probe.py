"""Measure the loader of whichever Quorank this Python has, which may be an earlier release, and print JSON.

Its arguments are prepared data, an empty folder and the settings as JSON.
"""

import json
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np

from quorank.pipelines.settings import settings_from
from quorank.pipelines.training.feed import Feed
from quorank.slurm.environment import Place

if CURRENT := find_spec("quorank.pipelines.runs") is not None:
    from quorank.pipelines.runs.building import build_model
    from quorank.pipelines.runs.planning import plan_run
    from quorank.pipelines.runtime.world import joined
else:
    from quorank.pipelines.run_planning import plan_run
    from quorank.pipelines.world import joined

STEPS, RANKS = 300, 4


def rate(make: Callable[[int], object], batch: int) -> float:
    """Return the requests a second of this thread. Blocks are read as the steps reach them."""
    make(0)
    start = time.thread_time()
    for step in range(STEPS, 2 * STEPS):
        make(step)
    return STEPS * batch / (time.thread_time() - start)


def busiest(run: Any, feed: Any) -> float:
    """Return the lookups that the busiest rank would serve against the mean, were every table sharded in blocks."""
    sizes, served = {table.name: table.rows for own in run.manifest.layouts for table in own.tables}, np.zeros(RANKS)
    for step in range(20):
        for name, lookup in feed.make(step).batch.lookups.items():
            served += np.bincount(lookup.rows.numpy() // -(-sizes[name] // RANKS), minlength=RANKS)
    return served.max() / served.mean()


def main() -> None:
    run = plan_run(sys.argv[1], sys.argv[2], settings_from(json.loads(sys.argv[3])))
    run.write()
    with joined(Place(), run.settings.trainer) as world:
        feed = Feed(run, world, "base", build_model(run, world) if CURRENT else True)
        whole = rate(feed.make, feed.batch_size)
        host = rate(feed.load, feed.batch_size) if CURRENT else whole
        print(json.dumps({"host": host, "whole": whole, "busiest": busiest(run, feed)}))


if __name__ == "__main__":
    main()
