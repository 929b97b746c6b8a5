"""Write job scripts and queue them, each after the one before."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..data.errors import QuorankError
from .jobs import cancel, sbatch
from .script import job_script
from .settings import Resources


@dataclass(frozen=True)
class Job:
    """A job is the text of a script and, once it is queued, its id and log file."""

    script: str
    id: str | None = None
    """The id is None in a dry run."""
    log: Path | None = None


def submit_chain(steps: Sequence[tuple[Resources, Sequence[str]]], logs: Path, dry_run: bool = False) -> list[Job]:
    """Queue all of the `quorank` command lines, or none. The scripts stay in `logs`, beside their output."""
    jobs = [Job(job_script(resources, arguments, logs)) for resources, arguments in steps]
    if dry_run:
        return jobs
    logs.mkdir(parents=True, exist_ok=True)
    ids: list[str] = []
    try:
        for job in jobs:
            with tempfile.NamedTemporaryFile("w", suffix=".sbatch") as draft:
                Path(draft.name).write_text(job.script)
                ids.append(sbatch(Path(draft.name), after=ids[-1] if ids else None))
            (logs / f"{ids[-1]}.sbatch").write_text(job.script)
    except QuorankError:
        cancel(ids)
        raise
    return [replace(job, id=job_id, log=logs / f"{job_id}.log") for job, job_id in zip(jobs, ids, strict=True)]
