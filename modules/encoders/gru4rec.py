"""GRU4Rec (Hidasi et al., 2016)."""

from torch import Tensor

from ..ops.products import Linear
from ..settings import ModelSettings
from .base import CausalEncoder, History
from .gru import GRU


class GRU4Rec(CausalEncoder):
    """GRU4Rec runs a GRU over the history and projects its state to D."""

    packs = True

    def __init__(self, settings: ModelSettings, max_history: int) -> None:
        super().__init__(settings, max_history)
        self.gru = GRU(settings.dim, settings.hidden)
        self.out = Linear(settings.hidden, settings.dim)

    def states(self, history: History, last_only: bool) -> Tensor:
        return self.gru.states(history, last_only, self.out)
