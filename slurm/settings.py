"""What a job asks of the cluster. A cluster profile is a YAML file of these."""

import re
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from ..data.errors import QuorankError, suggestion
from ..data.settings import Section, read_yaml

_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")
_CPUS_BESIDE_THE_LOADER = 3
"""A GPU task needs one for its own thread, one for NCCL's, which spins, and one to write checkpoints."""
_RESERVED_OPTIONS = re.compile(
    r"--(nodes|ntasks|ntasks-per-node|ntasks-per-gpu|gpus|gpus-per-node|gpus-per-task|time|signal|output|open-mode|wrap)(=|$)"
    r"|--gres=.*gpu"
)


def seconds_in(time: str) -> int:
    """Convert a SLURM time limit to seconds. Its forms are M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    match = _TIME.fullmatch(time)
    if match is None:
        raise ValueError("write minutes, H:MM:SS or D-HH:MM:SS")
    days, *parts = match.groups()
    given = [int(part) for part in parts if part is not None]
    units = (3600, 60, 1) if days or len(given) == 3 else (60, 1)
    return 86_400 * int(days or 0) + sum(part * unit for part, unit in zip(given, units, strict=False))


class Resources(Section):
    """These settings say what a job asks of the cluster."""

    nodes: PositiveInt = 1
    """Nodes of the job."""
    gpus_per_node: NonNegativeInt = 1
    """Each gets a task. 0 is for CPU nodes, with one task each."""
    gpu_type: str | None = None
    """As the cluster names it, such as h100."""
    cpus_per_task: PositiveInt | None = None
    """By default data.workers plus 3 for a GPU task, and otherwise the cluster's default."""
    mem: str | None = None
    """Host memory of each node, such as 128G."""
    time: str | None = None
    """The limit of one attempt. Training that needs longer saves and requeues itself."""
    partition: str | None = None
    """By default the cluster's."""
    account: str | None = None
    """By default yours."""
    job_name: str | None = None
    """By default quorank-COMMAND."""
    warning_seconds: PositiveInt = Field(default=120, le=65_535)
    """How long before the time limit training starts to save. At most half of --time."""
    sbatch: tuple[str, ...] = ()
    """Further sbatch options, each as --name=value. Unknown options before the -- are taken as these.

    Those for containers, --container-*, go to srun.
    """
    setup: tuple[str, ...] = ()
    """Shell lines to run first, such as `module load cuda`. These alone are not quoted."""
    separate_stages: bool = False
    """Run stage 2 as a job of its own, once stage 1 has succeeded. Any --adapter-* option implies it."""
    adapter_nodes: PositiveInt | None = None
    """For that job."""
    adapter_gpus_per_node: NonNegativeInt | None = None
    """For that job."""
    adapter_time: str | None = None
    """For that job."""
    adapter_partition: str | None = None
    """For that job."""

    @field_validator("time", "adapter_time", mode="before")
    @classmethod
    def _readable_time(cls, time: object) -> object:
        if time is not None:
            seconds_in(str(time))
        return time

    @field_validator("sbatch")
    @classmethod
    def _long_and_not_reserved(cls, options: tuple[str, ...]) -> tuple[str, ...]:
        for option in options:
            if not option.startswith("--"):
                raise ValueError(f"write {option!r} as one word, in the form --name=value")
            if _RESERVED_OPTIONS.match(option):
                raise ValueError(f"{option} is set by Quorank; ask for tasks and GPUs with --nodes and --gpus-per-node")
        return options

    @property
    def tasks_per_node(self) -> int:
        """Return the number of tasks on each node: one for each GPU, or one on a CPU node."""
        return max(self.gpus_per_node, 1)

    def for_loader(self, workers: int) -> "Resources":
        """Give a GPU task the CPUs that it needs with so many loader threads, unless their number was given."""
        cpus = self.cpus_per_task or (_CPUS_BESIDE_THE_LOADER + workers if self.gpus_per_node else None)
        return self.model_copy(update={"cpus_per_task": cpus})

    def for_adapter(self) -> "Resources | None":
        """Return the resources of stage 2 if it is a job of its own, and otherwise None."""
        own = {n.removeprefix("adapter_"): value for n, value in self if n.startswith("adapter_") and value is not None}
        return self.model_copy(update=own) if own or self.separate_stages else None


def read_profile(path: str | Path) -> dict[str, Any]:
    """Read a cluster profile as values for `Resources`, and refuse an unknown option."""
    profile = {name.replace("-", "_"): value for name, value in read_yaml(Path(path)).items()}
    if unknown := [name for name in profile if name not in Resources.model_fields]:
        raise QuorankError(f"{path}: there is no option {unknown[0]}{suggestion(unknown[0], Resources.model_fields)}")
    return {name: [v] if name in ("sbatch", "setup") and isinstance(v, str) else v for name, v in profile.items()}
