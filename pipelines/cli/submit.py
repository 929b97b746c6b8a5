"""`quorank submit`: check a command on the login node, then queue it. Imports no torch."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from ...data.dataset import Dataset
from ...data.errors import QuorankError
from ...data.folders import require_unused
from ...data.io.listing import list_files
from ...data.locks import node_local_locks
from ...slurm.jobs import ACTIVE_STATES, record_job, recorded_jobs, state_of
from ...slurm.settings import Resources
from ...slurm.submit import Job, submit_chain
from ..runs.planning import plan_run
from ..runs.run import SLURM_FOLDER, Run
from ..runtime.lock import lock_holder
from ..serving.manifest import ExportManifest
from ..tuning.outcome import Outcome
from ..tuning.settings import SearchSettings
from ..tuning.study import plan_study
from .parser import options_of, parse, training_settings

_OTHER_LOGS = Path("quorank-jobs")
_COMMANDS = (
    "train", "tune", "prepare", "features", "evaluate", "compare", "export", "rank", "recommend", "similar", "vectors",
    "selftest",
)  # fmt: skip


def submit(arguments: Sequence[str], resources: Resources | None = None, dry_run: bool = False) -> list[Job]:
    """Queue `quorank ARGUMENTS`, such as ["train", "data", "--out", "run"]. A finished run queues nothing."""
    resources, arguments = resources or Resources(), list(arguments)
    if not arguments or arguments[0] not in _COMMANDS:
        raise QuorankError(f"after the -- give {', '.join(_COMMANDS[:-1])} or {_COMMANDS[-1]}, with its arguments")
    command = parse(arguments)
    for used in filter(None, [resources, resources.for_adapter() if command.command == "train" else None]):
        if getattr(command, "devices", None) not in (None, used.tasks_per_node):
            raise QuorankError(
                f"--devices is {command.devices}, but --gpus-per-node {used.gpus_per_node} gives "
                f"{used.tasks_per_node} tasks on each node; leave --devices out"
            )
    if command.command == "train":
        return _submit_training(command, arguments, resources, dry_run)
    if command.command == "tune":
        return _submit_study(command, arguments, resources, dry_run)
    logs = _OTHER_LOGS.resolve()
    if command.command == "prepare":
        from ...data.io.source import Source
        from ...data.prepare.log.inputs import Inputs
        from ...data.prepare.prepare import is_table
        from ...data.prepare.settings import PrepareSettings

        require_unused(command.out)
        if not is_table(options := options_of(PrepareSettings, command)):
            Inputs(command.log, options)
        elif command.log:
            Source(command.log, [options.label or ""], options)
        resources = resources.model_copy(update={"nodes": 1, "gpus_per_node": 0})
    elif command.command == "features":
        require_unused(command.out)
        Dataset(command.data).check_files()
        resources = resources.model_copy(update={"nodes": 1, "gpus_per_node": 0})
    elif command.command == "evaluate":
        run = Run.open(command.run)
        run.best_checkpoint()
        run.data.check_files()
        logs, resources = run.folder / SLURM_FOLDER, resources.for_loader(run.settings.data.workers)
    elif command.command == "export":
        require_unused(command.out)
        Run.open(command.run).best_checkpoint()
        resources = resources.model_copy(update={"nodes": 1, "gpus_per_node": 0})
    elif command.command == "compare":
        resources = resources.model_copy(update={"nodes": 1, "gpus_per_node": min(resources.gpus_per_node, 1)})
    elif command.command == "rank" and not ExportManifest.read(command.model).spec.schema.has_history:
        # Encoding a table's rows takes longer than scoring them, and every rank would do it.
        resources = resources.model_copy(update={"nodes": 1, "gpus_per_node": min(resources.gpus_per_node, 1)})
    elif command.command in ("recommend", "similar", "vectors"):
        ExportManifest.read(command.model).require_catalogue(command.model)
    for name in ("requests", "log", "items"):
        if getattr(command, name, None):
            list_files(getattr(command, name))
    return submit_chain([(resources, arguments)], logs, dry_run)


def _submit_study(command: Namespace, arguments: list[str], resources: Resources, dry_run: bool) -> list[Job]:
    """An array with a task for each worker."""
    search, settings = options_of(SearchSettings, command), training_settings(command)
    plan_study(command.data, command.out, command.budget, search, settings, command.workers)
    if resources.nodes > 1 or resources.gpus_per_node > 1:
        raise QuorankError("each trial runs on one device; give tune --workers N in place of more nodes or GPUs")
    if (command.out / Outcome.FILE).exists():
        return []
    if (command.workers or 1) > 1 and (option := node_local_locks(command.out)):
        raise QuorankError(
            f"{command.out} is on a file system mounted with {option}, where workers on different nodes cannot see "
            "each other's locks; choose an --out on another one, or give --workers 1"
        )
    resources = resources.for_loader(settings.data.workers)
    array = resources.model_copy(update={"sbatch": (f"--array=0-{(command.workers or 1) - 1}", *resources.sbatch)})
    return submit_chain([(array, [*arguments, "--workers", "1"])], command.out.resolve() / SLURM_FOLDER, dry_run)


def _submit_training(command: Namespace, arguments: list[str], resources: Resources, dry_run: bool) -> list[Job]:
    run = plan_run(command.data, command.out, training_settings(command), command.init, command.refit)
    logs = run.folder / SLURM_FOLDER
    if holder := lock_holder(run.folder):
        raise QuorankError(f"{command.out} is being trained by {holder}; wait for it, or choose another --out")
    for job in recorded_jobs(logs):
        if (state := state_of(job)).startswith(ACTIVE_STATES):
            raise QuorankError(f"{command.out} already has job {job}, which is {state}; wait for it or scancel it")
    left = [stage for stage in run.stages(command.stage) if not run.progress().finished(stage)]
    if second := resources.for_adapter():
        steps = [(second if stage == "adapter" else resources, [*arguments, "--stage", stage]) for stage in left]
    else:
        steps = [(resources, arguments)] if left else []
    for used, _ in steps:
        if (accelerator := run.settings.trainer.accelerator) == ("cpu" if used.gpus_per_node else "cuda"):
            raise QuorankError(
                f"trainer.accelerator is {accelerator}, but a job asks for {used.gpus_per_node} GPUs a node"
            )
    jobs = submit_chain([(used.for_loader(run.settings.data.workers), own) for used, own in steps], logs, dry_run)
    for job in jobs:
        if job.id:
            record_job(logs, job.id)
    return jobs
