"""The interface of every encoder. S is sequences, L their padded length and D is `model.dim`."""

import pkgutil
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ...data.errors import QuorankError
from ..ops.fused import take
from ..ops.packing import Packing
from ..registry import ENCODERS
from ..settings import ModelSettings


class History(NamedTuple):
    """This is a batch of S histories, each padded on the right to L events."""

    vectors: Tensor
    """The events' vectors are [S, L, D], oldest first. Positions from a sequence's length on hold arbitrary vectors."""
    lengths: Tensor
    """The lengths are [S], and each is at least 1."""
    items: Tensor
    """These [S, L] numbers are equal where the items are."""
    user: Tensor
    """This is the user id's [S, D] embedding if the encoder sets `uses_user_id`, and otherwise zeros."""
    packing: Packing | None = None
    """Only for an encoder that sets `packs`. With it, the vectors and their states are [E, 1, width] in its order."""

    @property
    def positions(self) -> Tensor:
        """Return the positions 0 to L - 1, as [L]."""
        return torch.arange(self.vectors.shape[1], device=self.vectors.device)

    def at_last(self, states: Tensor) -> Tensor:
        """Pick [S, 1, width] from [S, L, width], at each sequence's last event."""
        if self.packing is not None:
            return take(states.flatten(0, 1), self.packing.last)
        firsts = states.shape[1] * torch.arange(states.shape[0], device=states.device)
        return take(states.flatten(0, 1), (firsts + self.lengths - 1)[:, None])

    def visible(self, last_only: bool) -> Tensor:
        """Return which positions each query may read: [S, 1, L] for the last events, or [1, L, L] for all of them."""
        queries = (self.lengths - 1)[:, None] if last_only else self.positions[None]
        return self.positions <= queries[..., None]


class Encoder(nn.Module):
    """An encoder turns each history into one vector. It sets `uses_user_id` if it reads `History.user`."""

    uses_user_id: ClassVar[bool] = False
    is_user_id: ClassVar[bool] = False
    """Whether it returns `History.user` alone, which then stands for an empty history too."""
    packs: ClassVar[bool] = False
    """Whether it takes histories with a `packing`, which saves a CPU all work on padding."""

    def __init__(self, settings: ModelSettings, max_history: int) -> None:
        super().__init__()

    def inputs(self, vectors: Tensor) -> Tensor:
        """Prepare the events' [S, L, D] vectors, before dropout and the adapter act on them."""
        return vectors

    def outputs(self, encodings: Tensor) -> Tensor:
        """Finish the requests' [T, D] encodings. Work that is done here is not spent on padding."""
        return encodings

    def forward(self, history: History) -> Tensor:
        """Encode each whole history, and return [S, D]."""
        raise NotImplementedError


class CausalEncoder(Encoder):
    """A causal encoder's state at a position ignores later ones, so that one pass trains every position."""

    def states(self, history: History, last_only: bool) -> Tensor:
        """Encode every prefix as [S, L, D], or with `last_only` each whole history as [S, 1, D].

        Skip the work that `last_only` makes needless.
        """
        raise NotImplementedError

    def forward(self, history: History) -> Tensor:
        return self.states(history, last_only=True)[:, 0]


def encoder_class(name: str) -> type[Encoder]:
    """Import the encoder with a built-in name, or with a name of the form package.module:Class."""
    try:
        found = pkgutil.resolve_name(ENCODERS.get(name, name))
    except (ImportError, AttributeError) as error:
        raise QuorankError(f"model.encoder {name} cannot be imported: {error}; install it or set PYTHONPATH") from error
    if not (isinstance(found, type) and issubclass(found, Encoder)):
        raise QuorankError(f"model.encoder {name} must be a subclass of quorank.modules.encoders.base.Encoder")
    return found
