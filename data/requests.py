"""The one data model: a request is a user, their history, context, candidates and a label for each."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from .jagged import Jagged, offsets_of
from .loading.sampler import PADDING
from .table.rows import Rows

MAX_CANDIDATES = 100_000
MAX_SOURCES = 32
_PER_REQUEST = ("end", "user", "candidates", "labels", "source", "past_events")


@dataclass(frozen=True)
class Requests:
    """Requests as vocabulary indices. Request `t` has the history `sequences[sequence[t]][:end[t]]`."""

    sequences: Jagged
    sequence: np.ndarray
    end: np.ndarray
    user: np.ndarray
    candidates: np.ndarray
    """[requests, most candidates], filled with `PADDING`."""
    labels: np.ndarray
    source: np.ndarray
    """Which retrieval gave the candidates. For slicing results, never a model input."""
    past_events: np.ndarray
    """The history's length before it was cut."""
    context: dict[str, Jagged] = field(default_factory=dict)
    fallbacks: int = 0
    rows: Rows | None = None
    """Of a wide table: one for each candidate, in order."""

    def __len__(self) -> int:
        return len(self.end)

    def slice(self, start: int, stop: int) -> "Requests":
        """Each of the result has a sequence of its own."""
        rows = np.arange(start, min(stop, len(self)))
        return Requests(
            sequences=self.sequences.slices(self.sequence[rows], 0, self.end[rows]),
            sequence=rows - start,
            **{name: getattr(self, name)[start:stop] for name in _PER_REQUEST},
            context={name: cells.take(rows) for name, cells in self.context.items()},
        )

    @staticmethod
    def concat(parts: Sequence["Requests"]) -> "Requests":
        if len(parts) == 1:
            return parts[0]
        first_sequences = offsets_of(np.array([len(part.sequences) for part in parts]))
        return Requests(
            sequences=Jagged.concat([part.sequences for part in parts]),
            sequence=np.concatenate([p.sequence + first for p, first in zip(parts, first_sequences, strict=False)]),
            end=np.concatenate([part.end for part in parts]),
            user=np.concatenate([part.user for part in parts]),
            candidates=_stack([part.candidates for part in parts], PADDING),
            labels=_stack([part.labels for part in parts], 0),
            source=np.concatenate([part.source for part in parts]),
            past_events=np.concatenate([part.past_events for part in parts]),
            context={name: Jagged.concat([part.context[name] for part in parts]) for name in parts[0].context},
            fallbacks=sum(part.fallbacks for part in parts),
            rows=parts[0].rows and Rows.concat([part.rows for part in parts if part.rows]),
        )


def _stack(matrices: Sequence[np.ndarray], fill: int) -> np.ndarray:
    width = max(matrix.shape[1] for matrix in matrices)
    return np.concatenate(
        [
            m if m.shape[1] == width else np.pad(m, ((0, 0), (0, width - m.shape[1])), constant_values=fill)
            for m in matrices
        ]
    )
