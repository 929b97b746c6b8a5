"""The text of a job script."""

import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from ..data.errors import QuorankError
from .jobs import REQUEUE_FILE
from .settings import Resources, seconds_in

_FREE_PORT = 'import socket; s = socket.socket(); s.bind(("", 0)); print(s.getsockname()[1])'
_REQUEUE = "from quorank.slurm.jobs import requeue_if_running; print(requeue_if_running())"
# Given to sbatch, these would run the script itself in the container, where there is no srun.
_OF_CONTAINERS = re.compile(r"--(no-)?container(-|=|$)")


def _directive(option: str) -> str:
    if not option.isprintable():
        raise QuorankError(f"the sbatch option {option!r} holds a line break or another control character")
    # sbatch reads quotes as a shell does, except that a backslash escapes even inside them.
    return "#SBATCH " + shlex.quote(option).replace("\\", "\\\\")


def _in_container(srun: Sequence[str], program: Sequence[str], logs: Path) -> list[str]:
    """Return the lines that run the tasks in a container, and requeue the job for them if they ask."""
    given = {option.partition("=")[0] for option in srun}
    # Pyxis would start in the image's own folder, and the command's paths may be relative.
    by_pyxis = given & {"--container-image", "--container-name"}
    workdir = ['--container-workdir="$PWD"'] if by_pyxis and "--container-workdir" not in given else []
    return [
        f'request={shlex.quote(str(logs))}/"$SLURM_JOB_ID.requeue" status=0',
        " ".join([f'{REQUEUE_FILE}="$request"', shlex.join(srun), *workdir, shlex.join(program), "|| status=$?"]),
        f'if rm "$request" 2>/dev/null; then {shlex.join([sys.executable, "-P", "-c", _REQUEUE])}; fi',
        'exit "$status"',
    ]


def job_script(resources: Resources, arguments: Sequence[str], logs: Path) -> str:
    """Return a script that runs `quorank ARGUMENTS` on every task, with the Python that runs now."""
    if "\\" in str(logs):
        raise QuorankError(f"SLURM cannot log to {logs}, because the path holds a backslash")
    gpus, resumable = resources.gpus_per_node, arguments[0] in ("train", "tune")
    warning = min(resources.warning_seconds, max(seconds_in(resources.time) // 2, 1) if resources.time else 65_535)
    cpus = resources.for_loader(workers=1).cpus_per_task
    # sbatch keeps only the last --gres.
    gres = [":".join(filter(None, ["gpu", resources.gpu_type, str(gpus)]))] if gpus else []
    gres += [option.removeprefix("--gres=") for option in resources.sbatch if option.startswith("--gres=")]
    container = [option for option in resources.sbatch if _OF_CONTAINERS.match(option)]
    extra_options = [option for option in resources.sbatch if not (option.startswith("--gres=") or option in container)]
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
    # srun inherits sbatch's --export, and under NONE the tasks would lose what this script exports.
    srun = ["srun", "--export=ALL", "--kill-on-bad-exit=1", *([f"--cpus-per-task={cpus}"] if cpus else []), *container]
    program = [sys.executable, "-P", "-m", "quorank.pipelines", *arguments]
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
        *(_in_container(srun, program, logs) if container else [shlex.join([*srun, *program])]),
    ]
    return "\n".join(lines) + "\n"
