"""A bar for each epoch, on a terminal. Logs get the validation lines alone."""

from typing import Any

import pytorch_lightning as pl
from tqdm import tqdm

from ..module import StageModule


class EpochBar(pl.Callback):
    """This callback shows the current epoch's progress when stderr is a terminal."""

    def __init__(self, module: StageModule) -> None:
        self._module = module
        self._bar = tqdm(
            total=module.progress.steps_per_epoch, unit="step", leave=False, disable=None, dynamic_ncols=True
        )

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        epoch, done = divmod(self._module.progress.step - 1, self._module.progress.steps_per_epoch)
        self._bar.set_description(f"{self._module.stage} epoch {epoch + 1}", refresh=False)
        if done < self._bar.n:
            self._bar.reset()
        self._bar.update(done + 1 - self._bar.n)

    def teardown(self, *args: Any, **kwargs: Any) -> None:
        self._bar.close()
