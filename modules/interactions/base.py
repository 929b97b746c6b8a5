"""The interface of every interaction. T is requests, C the most candidates of one, and D is `model.dim`."""

from collections.abc import Iterable, Mapping
from typing import ClassVar

from torch import Tensor, nn

from ..inputs import Candidates, Embedded
from ..spec import ModelSpec


class Interaction(nn.Module):
    """Scores each candidate for its request's user. A score must not depend on the other candidates.

    It serves logs and wide tables, which `spec.schema.has_history` tells apart. On a table it must have a parameter.
    """

    all_objectives: ClassVar[bool] = False
    """Whether `forward` returns [T, C, members, objectives]. Otherwise each objective gets an instance of its own."""
    reads_numbers: ClassVar[bool] = False
    """Whether it reads the candidates' numbers itself, so that they are not added to the candidates' vectors."""
    reads_history: ClassVar[bool] = False
    """Whether it calls `Embedded.histories`, for which each request needs a sequence of its own."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.width = spec.model.dim
        """The width of what `candidates` returns."""

    def candidates(self, embedded: Embedded) -> Candidates:
        """Describe each candidate without the history. The adapter summarises these vectors."""
        return embedded.candidates

    def patch_shapes(self) -> dict[str, tuple[int, ...]]:
        """Name the shapes of the patches that the adapter is to make for each request.

        A patch starts at zero, and `forward` gives it its meaning, such as `weight * (1 + patch)` or `bias + patch`.
        """
        return {}

    def forward(
        self, users: Tensor, candidates: Candidates, embedded: Embedded, patches: Mapping[str, Tensor]
    ) -> Tensor:
        """Return [T, C] scores for [T, D] users, each of which is its history's encoding plus its context.

        On a wide table `users` is all zeros, and the adapter's FiLM has acted on `candidates`, though not on
        `embedded.candidates`. Scores outside `embedded.batch.mask` are ignored, but must be finite.

        `patches` holds a [T, *shape] tensor for each of `patch_shapes`, or nothing if the adapter is off or makes no
        patches. Patches of zeros must change no score.
        """
        raise NotImplementedError

    def penalties(self, embedded: Embedded) -> Iterable[Tensor]:
        """Yield terms to add to a batch's summed loss."""
        return ()
