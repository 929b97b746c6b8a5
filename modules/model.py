"""The one model: tables, inputs, an encoder, an interaction and an adapter. It does not know where its tables are."""

import pkgutil
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..data.batch import Batch, Lookup
from .adapter import Adaptation, Adapter
from .embeddings.tables import Tables
from .encoders.base import CausalEncoder, History, encoder_class
from .inputs import Candidates, Embedded, Inputs
from .interactions.base import Interaction
from .ops.fused import Dropout, take
from .registry import INTERACTIONS, LOSSES
from .settings import AdapterShape
from .spec import ModelSpec


class Network(nn.Module):
    """The network is the dense part of the base model."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        settings, has_history = spec.model, spec.schema.has_history
        self.inputs = Inputs(spec)
        self.encoder = encoder_class(settings.encoder)(settings, spec.max_history) if has_history else None
        self.interaction: Interaction = pkgutil.resolve_name(INTERACTIONS[spec.interaction])(spec)
        if has_history:
            self.no_history = nn.Parameter(torch.zeros(1, settings.dim))
            self.dropout = Dropout(settings.dropout)

    def forward(self, embedded: Embedded, candidates: Candidates, adaptation: Adaptation | None) -> Tensor:
        """Return [T, C] scores. The adapter's FiLM acts on the history, or where there is none on the candidates."""
        users = embedded.context
        if self.encoder is not None:
            users = self._encode(self.encoder, embedded, adaptation) + users
        elif adaptation is not None:
            requests, indices = candidates.indices.shape[0], candidates.indices
            modulated = adaptation.modulate(candidates.padded(), torch.arange(requests, device=indices.device))
            candidates = Candidates(
                modulated.flatten(0, 1), torch.arange(indices.numel(), device=indices.device).view_as(indices)
            )
        return self.interaction(users, candidates, embedded, adaptation.patches if adaptation else {}).float()

    def _encode(self, encoder: nn.Module, embedded: Embedded, adaptation: Adaptation | None) -> Tensor:
        batch, states = embedded.batch, []
        for bucket in batch.buckets:
            vectors = take(embedded.items, bucket.items)
            if embedded.events is not None and bucket.events is not None:
                vectors = vectors + take(embedded.events, bucket.events)
            vectors = self.dropout(vectors)
            if adaptation is not None:
                vectors = adaptation.modulate(vectors, bucket.targets)
            history = History(vectors, bucket.lengths, bucket.items, take(embedded.user, bucket.targets))
            if batch.shared:
                assert isinstance(encoder, CausalEncoder)
                states.append(encoder.states(history, last_only=False).flatten(0, 1))
            else:
                states.append(encoder(history))
        users = take(torch.cat([*states, self.no_history]), batch.readout)
        for vectors in (embedded.user, embedded.events):
            if vectors is not None and vectors.requires_grad and not states:
                # A rank whose batch has no history must still join a sharded table's backward exchange.
                users = users + 0 * vectors.sum()
        return users


class Model(nn.Module):
    """A model scores a batch. Its dense weights start at random, and it has an adapter if its spec says so."""

    def __init__(self, spec: ModelSpec, tables: Tables) -> None:
        super().__init__()
        self.spec, self.tables, self.network = spec, tables, Network(spec)
        self._loss = pkgutil.resolve_name(LOSSES[spec.loss])
        self.adapter: Adapter | None = None
        if spec.adapter is not None:
            self.add_adapter(spec.adapter)

    def add_adapter(self, shape: AdapterShape) -> None:
        """Add a new adapter, which changes no score until it is trained."""
        interaction = self.network.interaction
        film_dim = self.spec.model.dim if self.spec.schema.has_history else interaction.width
        adapter = Adapter(interaction.width, interaction.patch_shapes(), shape, film_dim)
        self.adapter = adapter.to(next(self.network.parameters()).device)

    def compile_dense(self) -> None:
        """Compile piece by piece, since what lies between the pieces changes from batch to batch."""
        encoder, interaction = self.network.encoder, self.network.interaction
        pieces = [(interaction, "candidates"), (interaction, "forward"), (self.adapter, "forward")]
        for module, name in [(encoder, "states" if isinstance(encoder, CausalEncoder) else "forward"), *pieces]:
            if module is not None and name not in vars(module):
                setattr(module, name, torch.compile(getattr(module, name), dynamic=True))

    def named_state(self) -> dict[str, Tensor]:
        """Return dense weights, tables and their accumulators, named alike for every placement and not copied."""
        dense = {name: tensor for name, tensor in self.state_dict().items() if not name.startswith("tables.")}
        return dense | {f"tables.{name}": tensor for name, tensor in self.tables.state().items()}

    def fields(self, lookups: Mapping[str, Lookup], bags: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Look rows up, and compose the vectors of their fields."""
        if not lookups:
            return {}
        values = self.tables({name: lookup.rows for name, lookup in lookups.items()})
        return self.network.inputs.compose(values, lookups, bags)

    def embed(self, batch: Batch, items: Tensor | None = None) -> Embedded:
        """Turn a batch into vectors. The [U, D] vectors of its `items` may be given in place of their lookups."""
        return self.network.inputs(batch, self.fields(batch.lookups, batch.bags), items)

    def _outputs(self, embedded: Embedded, adapt: bool) -> Tensor:
        candidates = self.network.interaction.candidates(embedded)
        adaptation = self.adapter(*candidates, embedded.batch.mask) if adapt and self.adapter else None
        return self.network(embedded, candidates, adaptation)

    def score(self, embedded: Embedded, adapt: bool) -> Tensor:
        """Return [T, C] logits, or predictions of a numeric label. Those outside the batch's mask mean nothing."""
        scores, objective = self._outputs(embedded, adapt), self.spec.schema.objective
        return objective.mean + objective.std * scores.double() if objective.loss == "numeric" else scores

    def forward(self, batch: Batch, adapt: bool = True) -> Tensor:
        """Embed a batch and score it."""
        return self.score(self.embed(batch), adapt)

    def summed_loss(self, batch: Batch, adapt: bool = True) -> Tensor:
        """Return the loss summed over the batch's requests, with the interaction's penalty."""
        embedded, objective = self.embed(batch), self.spec.schema.objective
        labels = (batch.labels - objective.mean) / objective.std if objective.loss == "numeric" else batch.labels
        loss = self._loss(self._outputs(embedded, adapt), labels.float(), batch.mask)
        return sum(self.network.interaction.penalties(embedded), start=loss)
