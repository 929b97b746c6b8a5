"""Functions that tests run on every rank. Starting ranks is slow, so each does several things."""

import errno

import torch

from quorank.data.errors import TrainingFailed
from quorank.data.settings import RequestFormat
from quorank.pipelines.evaluation.on_ranks import evaluate_on_ranks
from quorank.pipelines.runs import checkpoints
from quorank.pipelines.runs.building import build_model
from quorank.pipelines.runs.progress import Progress
from quorank.pipelines.runs.run import Run
from quorank.pipelines.training.module import StageModule
from quorank.pipelines.training.stages import train_stages


def train_all(world, folders):
    """Sampled z is noise that differs by rank, so it is switched off."""
    torch.randn_like = torch.zeros_like
    for folder in folders:
        train_stages(world, folder, Run.open(folder).settings.stages)


def train_and_evaluate(world, folders, run, requests):
    train_all(world, folders)
    shards = build_model(Run.open(folders[0]), world).tables.state()["item__quotient.weight"]
    held = world.gather(sum(len(shard.tensor) for shard in shards.local_shards()))
    return held, [evaluate_on_ranks(world, run, "test", file, RequestFormat()) for file in (None, *requests)]


def reshard_and_train(world, copies, folders):
    """Load each (run, checkpoint, target) as its run places it, and save it again."""
    for folder, source, target in copies:
        run = Run.open(folder)
        module = StageModule(build_model(run, world), "base", run, None, world)
        checkpoints.load(source, module.training_state(), world)
        writer = checkpoints.Checkpoints(target.parent, world, keep=9)
        writer.save(target.name, module.training_state(), Progress())
        writer.wait()
    train_all(world, folders)


def fail_on_the_last_rank(world, nan_run, full_disk_run):
    """Return every rank's message for each fault."""
    last, messages = world.rank == world.ranks - 1, []
    step, write = StageModule.training_step, checkpoints.dcp.FileSystemWriter.write_data

    def poisoned(self, batch):
        return step(self, batch) * (torch.nan if last and self.progress.step == 11 else 1)

    def full(self, plan, planner):
        if last and "000000015" in str(self.path):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(self, plan, planner)

    for folder, owner, name, fault in [
        (nan_run, StageModule, "training_step", poisoned),
        (full_disk_run, checkpoints.dcp.FileSystemWriter, "write_data", full),
    ]:
        original = getattr(owner, name)
        setattr(owner, name, fault)
        try:
            train_stages(world, folder, ["base"])
        except TrainingFailed as error:
            messages.append(world.gather(str(error)))
        setattr(owner, name, original)
    return messages
