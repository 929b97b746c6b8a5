"""A Lightning strategy for models with TorchRec shards: data-parallel ranks, with hands off their tables."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy
from torch.nn.attention import SDPBackend, sdpa_kernel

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
    """This is DDP in which the dense gradients share one all-reduce with those of the replicated tables.

    The stock strategy would move the model, and send rank 0's shards to every rank. Its wrapper adds two collectives
    to a step, and orders its sums by the steps that it has seen, so that a resumed run would round differently.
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
        """Do nothing, since every rank built the same weights, and the model's tables exchange all gradients."""

    def teardown(self) -> None:
        """Leave the model on its device for the next stage."""


@contextmanager
def reproducible(device: torch.device) -> Iterator[None]:
    """Have a GPU add in a fixed order, and convolve in full float32 in both passes. A CPU does so as it is."""
    if device.type != "cuda":
        yield
        return
    memory: Any = torch.utils.deterministic
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    fills, memory.fill_uninitialized_memory = memory.fill_uninitialized_memory, False
    # An encoder of the user's own may need an operation that has no such form.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        # Under `warn_only` the fused kernels of attention would still add by atomics.
        cudnn = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
        with cudnn, sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.use_deterministic_algorithms(before[0], warn_only=before[1])
        memory.fill_uninitialized_memory = fills
