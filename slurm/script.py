"""The text of a job script."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from ..data.errors import QuorankError
from .settings import Resources, seconds_in

_FREE_PORT = 'import socket; s = socket.socket(); s.bind(("", 0)); print(s.getsockname()[1])'


def _directive(option: str) -> str:
    if not option.isprintable():
        raise QuorankError(f"the sbatch option {option!r} holds a line break or another control character")
    # sbatch reads quotes as a shell does, except that a backslash escapes even inside them.
    return "#SBATCH " + shlex.quote(option).replace("\\", "\\\\")


def job_script(resources: Resources, arguments: Sequence[str], logs: Path) -> str:
    """Return a script that runs `quorank ARGUMENTS` on every task, with the Python that runs now."""
    if "\\" in str(logs):
        raise QuorankError(f"SLURM cannot log to {logs}, because the path holds a backslash")
    gpus, resumable = resources.gpus_per_node, arguments[0] in ("train", "tune")
    warning = min(resources.warning_seconds, max(seconds_in(resources.time) // 2, 1) if resources.time else 65_535)
    cpus = resources.cpus_per_task or (2 if gpus else None)
    # sbatch keeps only the last --gres.
    gres = [":".join(filter(None, ["gpu", resources.gpu_type, str(gpus)]))] if gpus else []
    gres += [option.removeprefix("--gres=") for option in resources.sbatch if option.startswith("--gres=")]
    extra_options = [option for option in resources.sbatch if not option.startswith("--gres=")]
    options = {
        "job-name": resources.job_name or f"quorank-{arguments[0]}",
        "nodes": resources.nodes,
        "ntasks-per-node": resources.tasks_per_node,
        "gres": ",".join(gres) or None,
        "cpus-per-task": cpus,
        "mem": resources.mem,
        "time": resources.time,
        "partition": resources.partition,
        "account": resources.account,
        "output": str(logs).replace("%", "%%") + "/%j.log",
        "open-mode": "append",
        "signal": f"USR1@{warning}" if resumable else None,
    }
    directives = [f"--{name}={value}" for name, value in options.items() if value is not None]
    srun = ["srun", "--kill-on-bad-exit=1", *([f"--cpus-per-task={cpus}"] if cpus else [])]
    lines = [
        "#!/bin/bash",
        *map(_directive, [*directives, "--requeue", *extra_options]),
        "set -e",
        *resources.setup,
        *(["export CUDA_VISIBLE_DEVICES="] if gpus == 0 else []),
        "# A port that is free now, so that two jobs can share a node.",
        f"export MASTER_PORT=$({shlex.join([sys.executable, '-c', _FREE_PORT])})",
        "# The tasks need time to save, so this shell must outlive the signal.",
        "trap : TERM USR1",
        shlex.join([*srun, sys.executable, "-P", "-m", "quorank.pipelines", *arguments]),
    ]
    return "\n".join(lines) + "\n"
