"""Kill a 2-rank run at random moments, and check that it still ends with the uninterrupted weights.

Usage: python tests/faults.py [--kills 50] [--seed 0]
"""

import argparse
import os
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

from helpers import assert_same_state, cli, curve, flags, last_state, prepared, ranks_of, start, steps_done, wait_until

from quorank.data.synthetic import write_synthetic_log

BASE_STEPS, ADAPTER_STEPS = 50, 30
SETTINGS = {
    "embedding.placement": "sharded",
    "base.max_steps": BASE_STEPS,
    "base.validate_every_steps": 8,
    "base.patience": 99,
    "base.min_gain": 0.01,
    "adapter.max_epochs": 99,
    "adapter.max_steps": ADAPTER_STEPS,
    "adapter.validate_every_steps": 8,
    "adapter.patience": 99,
    "checkpoint.every_steps": 3,
    "trainer.log_steps": 1,
}
KILLS_PER_RUN = 10


def command(data, run):
    return ["train", data, "--out", run, "--devices", 2, *flags(SETTINGS)]


def kill_once(data, run, step, rng):
    """Return who was killed, and whether that tore a save. A step of None is a moment during start-up."""
    history = run / "history.jsonl"
    before = history.stat().st_ino if history.exists() else None
    launcher = start(*command(data, run))
    wait_until(lambda: len(ranks_of(launcher)) == 2)
    ranks = ranks_of(launcher)
    if step is None:
        time.sleep(rng.uniform(0, 3))
    else:
        # A resumed run first replaces the metrics file with the part that its checkpoint covers.
        wait_until(lambda: history.exists() and history.stat().st_ino != before)
        resumed_at = steps_done(run)
        wait_until(lambda: steps_done(run) >= max(step, resumed_at + 1))
        if rng.random() < 0.5:
            wait_until(lambda: any((run / "checkpoints").glob(".*.tmp")))
        time.sleep(rng.uniform(0, 0.03))
    victims = {"rank 0": ranks[:1], "rank 1": ranks[1:], "launcher": [launcher.pid], "all": [*ranks, launcher.pid]}
    victim = rng.choice(list(victims))
    for pid in victims[victim]:
        os.kill(pid, signal.SIGKILL)
    # The pipes close only when every rank has gone.
    errors = launcher.communicate(timeout=60)[1]
    assert launcher.returncode != 0
    assert not victim.startswith("rank") or f"{victim} was killed by SIGKILL" in errors, errors
    return victim, any((run / "checkpoints").glob(".*.tmp"))


def run_faults(data, folder, kills, seed):
    rng, tally = random.Random(seed), Counter()
    assert cli(*command(data, folder / "straight")).returncode == 0
    for first in range(0, kills, KILLS_PER_RUN):
        run = folder / f"killed-{first}"
        for step in sorted(rng.sample(range(1, BASE_STEPS + ADAPTER_STEPS - 10), min(KILLS_PER_RUN, kills - first))):
            moment = None if rng.random() < 0.1 else step
            victim, torn = kill_once(data, run, moment, rng)
            when = "at start-up" if moment is None else "in stage 1" if steps_done(run) <= BASE_STEPS else "in stage 2"
            tally.update(["kills", f"of {victim}", when, *["during a save"] * torn])
        done = cli(*command(data, run))
        assert done.returncode == 0, done.stderr
        assert_same_state(last_state(run), last_state(folder / "straight"))
        assert curve(run) == curve(folder / "straight")
        assert (run / "metrics.json").read_text() == (folder / "straight" / "metrics.json").read_text()
        tally["runs that ended bit-identical"] += 1
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        log, items = write_synthetic_log(Path(name), users=400, items=1500, mean_events=14)
        data = prepared(Path(name), log, items=items)
        for what, count in sorted(run_faults(data.folder, Path(name), options.kills, options.seed).items()):
            print(count, what)
