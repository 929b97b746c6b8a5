"""A Lightning strategy for models with TorchRec shards: DDP for the dense part, and hands off the rest."""

from typing import Any, cast

import pytorch_lightning as pl
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel

from ..runtime.world import World


class _StartedRanks(LightningEnvironment):
    """The ranks already exist and have joined their group, whoever started them."""

    def __init__(self, world: World) -> None:
        super().__init__()
        self._place = world.place

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return self._place.ranks

    def global_rank(self) -> int:
        return self._place.rank

    def local_rank(self) -> int:
        return self._place.local_rank

    def node_rank(self) -> int:
        return self._place.rank // self._place.local_ranks


class TorchRecStrategy(DDPStrategy):
    """This strategy wraps only the dense part of a model in DDP.

    The stock one would move the model, and send rank 0's shards to every rank.
    """

    def __init__(self, world: World) -> None:
        super().__init__(cluster_environment=_StartedRanks(world))
        self._world = world

    @property
    def root_device(self) -> Any:
        return self._world.device

    def _configure_launcher(self) -> None:
        """There is nothing to launch, and the stock launcher would reset the number of threads."""

    def setup(self, trainer: pl.Trainer) -> None:
        super().setup(trainer)
        # Lightning's SIGTERM path stops without saving, and costs a broadcast and a GPU sync each step.
        internals = cast(Any, trainer)
        internals._signal_connector.register_signal_handlers = lambda: None
        internals.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None

    def model_to_device(self) -> None:
        """Do nothing, since the model was built on its device."""

    def configure_ddp(self) -> None:
        if self._world.ranks > 1:
            # A rank with no history in its batch skips the encoder. Looking for unused parameters also stops DDP
            # from reordering its buckets after the first step, which would make a resumed run round differently.
            self.model = DistributedDataParallel(self.model, forward_sync_buffers=False, find_unused_parameters=True)

    def teardown(self) -> None:
        """Leave the model on its device for the next stage."""
        self.model = self.lightning_module
