"""The order of the jobs, and the report."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

import torch
from pages import table

from quorank.data.errors import QuorankError
from quorank.data.threads import thread_limit
from quorank.pipelines.settings import settings_from
from quorank.pipelines.training import stages  # noqa: F401  # Every job would import it again.

from . import checks, speed
from .jobs import Job
from .logs import prepare_zipf_log

MODELS = {
    "lists": {"data.shared_negatives": 0},
    # The default table trains as a full one. This leaves out only the codes, which are learned after the last step.
    "catalogue": {"embedding.kind": "full"},
}
_SECONDS_FOR_SPEED = 200
"""The checks must leave so much of the time."""


class Sizes(NamedTuple):
    items: int
    events: int
    batch: int
    seconds: float


SIZES = {"cuda": Sizes(1_000_000, 10_000_000, 16_384, 1.5), "cpu": Sizes(10_000, 100_000, 64, 0)}


def _described(device: str) -> str:
    name = torch.cuda.get_device_name() if device == "cuda" else "A rehearsal on the CPU"
    return f"{name}, torch {torch.__version__}, {thread_limit()} CPU cores"


class Session:
    """A session prepares the logs, runs the checks side by side, and then times one job at a time."""

    def __init__(self, options: Namespace, work: Path, deadline: float) -> None:
        self._options, self._work, self._deadline = options, work, deadline
        self._sizes = SIZES[options.device]._replace(**({"batch": options.batch} if options.batch else {}))
        self._device = {"trainer.accelerator": options.device}
        self._timed = speed.endless(self._sizes.batch) | {"trainer.compile": not options.no_compile} | self._device
        self._timed |= dict(setting.partition("=")[::2] for setting in options.set)
        settings_from(self._timed)
        self._jobs: dict[str, Job] = {}
        self._passed = True

    def run(self) -> bool:
        """Print the report as it comes. Return whether every check passed and every job ended."""
        # This asks the driver's management library, and so leaves CUDA to the jobs.
        if self._options.device == "cuda" and not torch.cuda.device_count():
            raise QuorankError("torch sees no GPU; rehearse on the CPU with --device cpu")
        try:
            print(self._start("the device", _described, self._options.device).result(), flush=True)
            if self._options.only != "speed":
                self._check()
            if self._options.only != "checks":
                self._measure()
        finally:
            for job in self._jobs.values():
                job.stop()
        failures = {name: job.failure for name, job in self._jobs.items() if job.failure}
        for name, failure in failures.items():
            print(f"\nFAILED: {name}\n{failure}")
        return self._passed and not failures

    def _start(self, name: str, work: Callable[..., Any], *arguments: Any, spare: float = 0) -> Job:
        self._jobs[name] = job = Job(self._work, self._deadline - spare, work, *arguments)
        if self._options.device == "cpu":
            job.result()
        return job

    def _folder(self) -> Path:
        return Path(mkdtemp(dir=self._work))

    def _large_log(self) -> Path:
        if not (folder := self._work / "large").exists():
            self._start("the large log", prepare_zipf_log, folder, self._sizes.items, self._sizes.events).result()
        return folder

    def _time_quorank(self, name: str, model: str, seconds: float, spare: float = 0) -> Job:
        values = MODELS[model] | self._timed
        return self._start(name, speed.of_quorank, self._large_log(), self._folder(), values, seconds, spare=spare)

    def _check(self) -> None:
        options, small, jobs = self._options, self._work / "small", {}
        spare = 0 if options.only or options.device == "cpu" else min(_SECONDS_FOR_SPEED, options.seconds / 3)
        self._start("the small log", prepare_zipf_log, small, 3000, 40_000, 8).result()
        for model in options.models:
            for compiled in (False,) if options.no_compile else (False, True):
                for title, check in (("equals the CPU", checks.against_cpu), ("resumes", checks.resumed)):
                    name = f"{model}, {'compiled' if compiled else 'eager'}, {title}"
                    on_device = self._device | {"trainer.compile": compiled}
                    jobs[name] = self._start(name, check, small, self._folder(), MODELS[model], on_device, spare=spare)
        # Compiling takes minutes. Done now, beside the checks, it leaves the timed runs their graphs in torch's cache.
        warming = options.models if spare and not options.no_compile else []
        compiling = [self._time_quorank(f"{model}, compiling ahead", model, 0, spare) for model in warming]
        rows = []
        for name, job in jobs.items():
            results = job.result() or [("no result", False)] * 2
            rows.append([name, *(f"{'ok' if passed else 'FAILED'}: {text}" for text, passed in results)])
            self._passed &= all(passed for _, passed in results)
        print("\n" + table(["check", "stage 1", "stage 2"], rows), flush=True)
        for job in compiling:
            job.result()

    def _measure(self) -> None:
        items, _, batch, seconds = self._sizes
        plain = self._start("plain, timed", speed.of_plain, self._work, self._options.device, items, batch, seconds)
        results = {"plain": plain.result()}
        results |= {
            model: self._time_quorank(f"{model}, timed", model, seconds).result() for model in self._options.models
        }
        rows = []
        for stage in range(2):
            for name, own in results.items():
                if own:
                    rate, busy = own[stage]
                    against = f"{rate / results['plain'][stage][0]:.1f}x" if results["plain"] else ""
                    rows.append([f"stage {stage + 1}, {name}", f"{rate:,.0f}", against, f"{busy:.0%}" if busy else ""])
        header = [f"{items:,} items, batch {batch:,}", "requests a second", "against plain", "busy"]
        print("\n" + table(header, rows), flush=True)
