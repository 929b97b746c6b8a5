"""The Lightning module of either stage."""

from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from ...data.hashing import key_of
from ...modules.model import Model
from ..runs.checkpoints import State
from ..runs.progress import StageProgress
from ..runs.run import Run
from ..runtime.world import World
from ..settings import Stage
from .compiled import CompiledLoss
from .feed import Step, compiles
from .running_mean import RunningMean, TableMean

_MOST_STEPS_UNVALIDATED, _STEPS_TO_A_CLEAR_GAIN = 10_000, 520


class StageModule(pl.LightningModule):
    """This Lightning module trains one stage: the dense weights by Adam, and the tables by their own update."""

    def __init__(self, model: Model, stage: Stage, run: Run, progress: StageProgress, world: World) -> None:
        super().__init__()
        self.model, self.progress, self.world = model, progress, world
        self.stage: Stage = stage
        self.settings = settings = run.settings
        self.stage_settings, self._pace = settings.of(stage), run.pace(stage)
        self._dense_rate = self._pace.learning_rate * run.dense_rate_share(stage)
        self.base_frozen = stage == "adapter" and settings.adapter.schedule == "frozen"
        model.tables.freeze(self.base_frozen)
        model.network.requires_grad_(not self.base_frozen)

        self._trained = {n: p for n, p in model.named_parameters() if p.requires_grad and not n.startswith("tables.")}
        # Adam turns rounding noise in a gradient of zero into steps, and a tiny batch has more of that noise.
        eps = max(1e-6, 1e-4 / run.batch_size(stage))
        self._adam = torch.optim.AdamW(
            self._trained.values(), eps=eps, weight_decay=self.stage_settings.weight_decay, fused=True
        )
        # Adam makes its state at the first step, but a checkpoint needs somewhere to be loaded before that.
        for parameter in self._trained.values():
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self._adam.state[parameter] = {"step": parameter.new_zeros(()), **moments}
        self._mean = RunningMean(self._trained) if self.stage_settings.running_mean else None
        tables = {f"tables.{name}": table for name, table in model.tables.state().items() if name.endswith(".weight")}
        self._table_mean = TableMean(tables) if self.stage_settings.table_mean and not self.base_frozen else None
        self._loss = CompiledLoss(model, world.device) if compiles(run, world) else model.dense_loss

    def show_mean(self) -> None:
        """Put the tables' running mean into the model, if there is one, until the next step."""
        if self._table_mean:
            self._table_mean.show(True)

    def training_state(self) -> State:
        """Return the model's state together with the optimizer's, by the names that a checkpoint stores.

        That puts the tables' mean into the model.
        """
        adam = {f"adam.{n}.{key}": t for n, p in self._trained.items() for key, t in self._adam.state[p].items()}
        iterates = {name: t for mean in (self._mean, self._table_mean) if mean for name, t in mean.iterates.items()}
        self.show_mean()
        return self.model.named_state() | adam | {f"adam.{name}.iterate": t for name, t in iterates.items()}

    @property
    def learning_rate(self) -> float:
        """Return the current learning rate of the dense layers."""
        return self._adam.param_groups[0]["lr"]

    @property
    def validation_interval(self) -> int:
        """Return the number of steps between validations."""
        epoch = self.progress.steps_per_epoch
        if self.stage == "base" and self.model.spec.retrieves:
            # A small log's epoch gains less than validation's noise, which would then halve the rates too soon.
            epoch *= min(max(_STEPS_TO_A_CLEAR_GAIN // epoch, 1), round(4 * self._pace.growth**0.5))
        return self.stage_settings.validate_every_steps or min(epoch, _MOST_STEPS_UNVALIDATED)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self._adam

    def transfer_batch_to_device(self, batch: Step, device: torch.device, dataloader_idx: int) -> Step:
        """Leave the batch as it is, since the feed made it on the device."""
        return batch

    def on_train_batch_start(self, batch: Step, batch_idx: int) -> None:
        # The noise and the rates follow from the progress, so a checkpoint needs no generator or scheduler state.
        seed = key_of(self.settings.seed, self.stage, self.progress.step, self.world.rank)
        # A super-network draws its structure on the host, wherever it runs.
        torch.default_generator.manual_seed(seed)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        factor = self.stage_settings.decay**self.progress.decays * self._pace.warmup_factor(self.progress.step)
        if self.stage_settings.average != "none":
            factor *= 1 - 0.95 * (self.progress.step % self.validation_interval) / self.validation_interval
        self._adam.param_groups[0]["lr"] = factor * self._dense_rate
        self.model.tables.set_learning_rate(factor * self._pace.table_learning_rate)
        if self._mean:
            self._mean.before_step(self.progress.step)
        if self._table_mean:
            self._table_mean.show(False)

    def training_step(self, step: Step) -> Tensor:
        values = self.model.tables.look_up(step.batch.lookups)
        if step.following is not None:
            self.model.tables.expect(step.following.lookups)
        # The ranks' gradients are summed, which makes them that of the global mean.
        return self._loss(values, step.batch) / step.global_size

    def on_after_backward(self) -> None:
        for parameter in self._trained.values():
            # Whether a weight takes a step must not depend on which requests this rank had.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        self.model.tables.step([p.grad for p in self._trained.values() if p.grad is not None])

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        for mean in filter(None, (self._mean, self._table_mean)):
            mean.after_step(self.progress.step)
        self.progress.step += 1
