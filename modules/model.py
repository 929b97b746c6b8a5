"""The one model: tables, inputs, an encoder, an interaction and an adapter. It does not know where its tables are."""

import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from ..data.batch import Batch, Bucket, Lookup
from ..data.requests import POSITION
from ..data.schema import ITEM, Schema
from .adapter import Adaptation, Adapter
from .embeddings.codes import Codebook
from .embeddings.tables import Tables
from .encoders.base import CausalEncoder, Encoder, History, encoder_class
from .inputs import Candidates, Embedded, Inputs
from .interactions.base import Interaction
from .objectives import catalogue_loss, losses_of, summed_loss
from .ops.fused import Dropout, take
from .ops.packing import Packing, can_pack
from .registry import INTERACTIONS
from .rivals import RivalAdapter
from .settings import AdapterShape
from .spec import ModelSpec

_MOST_COMPARED = 32
"""Of a candidate's own numbers, by the adapter."""


class PositionBias(nn.Module):
    """What a display position adds to each objective. It averages zero over the training rows."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.shares = nn.Buffer(torch.tensor(schema.position_shares), persistent=False)
        self.effects = nn.Parameter(torch.zeros(len(schema.position_shares), len(schema.objectives)))

    def forward(self, positions: Tensor) -> Tensor:
        # The factor lets it learn before the rest of the model can take the effect for relevance.
        return take(30 * (self.effects - self.shares @ self.effects), positions)


class Network(nn.Module):
    """The dense part of the base model."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        settings, has_history = spec.model, spec.schema.has_history
        kind: type[Interaction] = pkgutil.resolve_name(INTERACTIONS[spec.interaction])
        self.inputs = Inputs(spec, candidate_numbers=not kind.reads_numbers)
        self.encoder = encoder_class(settings.encoder)(settings, spec.max_history) if has_history else None
        self.interaction = kind(spec)
        further = () if kind.all_objectives else range(1, len(spec.schema.objectives))
        self.further = nn.ModuleList(kind(replace(spec, output=number)) for number in further)
        self.position = PositionBias(spec.schema) if spec.schema.position else None
        if has_history:
            self.no_history = nn.Parameter(torch.zeros(1, settings.dim))
            self.dropout = Dropout(settings.dropout)

    def users(self, embedded: Embedded, adaptation: Adaptation | None = None) -> Tensor:
        """Return [T, D]: the encoding of each request's history, plus its context."""
        if self.encoder is None:
            return embedded.context
        return self._encode(self.encoder, embedded, adaptation) + embedded.context

    def forward(
        self, embedded: Embedded, candidates: Candidates, adaptation: Adaptation | None, users: Tensor | None = None
    ) -> Tensor:
        """Return [T, C, members, objectives]. FiLM acts on the history, or where there is none on the candidates.

        A caller that has the `users` already may give them.
        """
        users = self.users(embedded, adaptation) if users is None else users
        if self.encoder is None and adaptation is not None:
            requests, indices = candidates.indices.shape[0], candidates.indices
            modulated = adaptation.modulate(candidates.padded(), torch.arange(requests, device=indices.device))
            candidates = Candidates(
                modulated.flatten(0, 1), torch.arange(indices.numel(), device=indices.device).view_as(indices)
            )
        scores = self.interaction(users, candidates, embedded, adaptation.patches if adaptation else {})
        if not self.interaction.all_objectives:
            further = [one(users, cast(Interaction, one).candidates(embedded), embedded, {}) for one in self.further]
            scores = (torch.stack([scores, *further], 2) if further else scores[..., None])[:, :, None]
        return scores.float()

    def _encode(self, encoder: Encoder, embedded: Embedded, adaptation: Adaptation | None) -> Tensor:
        batch, states, rows = embedded.batch, [], []
        packs = encoder.packs and can_pack(embedded.items)
        for bucket in batch.buckets:
            packing = Packing.of(bucket.lengths, bucket.items.shape[1]) if packs else None
            events = _packed(bucket, packing) if packing else bucket
            vectors = self.dropout(encoder.inputs(embedded.events_of(events)))
            if adaptation is not None:
                vectors = adaptation.modulate(vectors, events.targets)
            history = History(vectors, bucket.lengths, bucket.items, take(embedded.user, bucket.targets), packing)
            if not batch.shared:
                states.append(encoder(history))
                continue
            assert isinstance(encoder, CausalEncoder)
            if packing:
                rows.append(sum(map(len, states)) + packing.rows.flatten())
            states.append(encoder.states(history, last_only=False).flatten(0, 1))
        readout = batch.readout
        if rows:
            readout = torch.cat([*rows, torch.tensor([sum(map(len, states))])])[readout]
        users = encoder.outputs(take(torch.cat([*states, self.no_history]), readout))
        return embedded.user if encoder.is_user_id else users


def _packed(bucket: Bucket, packing: Packing) -> Bucket:
    """Make each of a bucket's events a row of its own, in the packing's order."""
    sources = packing.sources[:, None]
    events = None if bucket.events is None else bucket.events.take(sources)
    targets = bucket.targets.take(packing.sources // bucket.items.shape[1])
    return Bucket(bucket.items.take(sources), bucket.lengths, targets, events)


class Model(nn.Module):
    """A model scores a batch. Its dense weights start at random, and it has an adapter if its spec says so."""

    def __init__(self, spec: ModelSpec, tables: Tables) -> None:
        super().__init__()
        self.spec, self.tables, self.network = spec, tables, Network(spec)
        self._losses = losses_of(spec.model.loss)
        coded = next((layout for layout in spec.layouts if layout.codes and tables.coded is None), None)
        self.codebook = Codebook(coded.codes, coded.dim) if coded and coded.codes else None
        """In a run, the partitions that are learned from the item table. An export's table has its own."""
        own, statistics = sum(feature.numbers for feature in spec.schema.of("candidate")), spec.schema.statistics
        self._compared = list(range(min(own, _MOST_COMPARED)))
        """The candidates' numbers that the adapter compares."""
        self._compared += [own + column for column in statistics.own_columns] if statistics else []
        self.adapter: Adapter | RivalAdapter | None = None
        if spec.adapter is not None:
            self.add_adapter(spec.adapter)

    def add_adapter(self, shape: AdapterShape) -> None:
        """Add a new adapter, which changes no score until it is trained."""
        interaction = self.network.interaction
        film_dim = self.spec.model.dim if self.spec.schema.has_history else interaction.width
        if shape.form == "rivals":
            objectives, recency = len(self.spec.schema.objectives), self.spec.schema.statistics is not None
            dropout = self.spec.model.dropout / 2
            adapter = RivalAdapter(interaction.width, len(self._compared), objectives, shape, recency, dropout)
        else:
            adapter = Adapter(interaction.width, interaction.patch_shapes(), shape, film_dim)
        self.adapter = adapter.to(next(self.network.parameters()).device)

    def named_state(self) -> dict[str, Tensor]:
        """Return dense weights, tables and their accumulators, named alike for every placement and not copied."""
        dense = {name: tensor for name, tensor in self.state_dict().items() if not name.startswith("tables.")}
        return dense | {f"tables.{name}": tensor for name, tensor in self.tables.state().items()}

    def fields(self, lookups: Mapping[str, Lookup], bags: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Look rows up, and compose the vectors of their fields."""
        return self.network.inputs.compose(self.tables.look_up(lookups), lookups, bags) if lookups else {}

    def embed(self, batch: Batch, items: Tensor | None = None) -> Embedded:
        """Turn a batch into vectors. The [U, D] vectors of its `items` may be given in place of their lookups."""
        return self.network.inputs(batch, self.fields(batch.lookups, batch.bags), items)

    def _outputs(self, embedded: Embedded, adapt: bool, positioned: bool, users: Tensor | None = None) -> Tensor:
        """[T, C, members, objectives], with numeric labels standardised."""
        network, batch, adapter = self.network, embedded.batch, self.adapter if adapt else None
        candidates = network.interaction.candidates(embedded)
        adaptation = adapter(*candidates, batch.mask) if isinstance(adapter, Adapter) else None
        outputs = network(embedded, candidates, adaptation, users)
        if isinstance(adapter, RivalAdapter):
            outputs, numbers = outputs.mean(2, keepdim=True), outputs.new_zeros(*batch.mask.shape, 0)
            if self._compared and batch.rows is not None:
                numbers = take(batch.numbers["candidate"][:, self._compared], batch.rows.indices)
            outputs = outputs + adapter(candidates.padded(), numbers, outputs[:, :, 0], batch.mask)[:, :, None].float()
        if positioned and network.position is not None and batch.targets:
            outputs = outputs + network.position(batch.targets[POSITION])
        return outputs

    def score(self, embedded: Embedded, adapt: bool, positioned: bool = False) -> Tensor:
        """Return [T, C, objectives] logits, or predicted numbers. Those outside the batch's mask mean nothing.

        If they are `positioned`, they include the effect of where each candidate was displayed.
        """
        outputs, objectives = self._outputs(embedded, adapt, positioned), self.spec.schema.objectives
        scores = outputs.mean(2) if outputs.shape[2] > 1 else outputs[:, :, 0]
        if all(objective.loss != "numeric" for objective in objectives):
            return scores
        pairs = zip(objectives, scores.double().unbind(2), strict=True)
        return torch.stack([o.mean + o.std * own if o.loss == "numeric" else own for o, own in pairs], 2)

    def forward(self, batch: Batch, adapt: bool = True) -> Tensor:
        """Embed a batch, and return the [T, C] scores of the first objective."""
        return self.score(self.embed(batch), adapt)[..., 0]

    def summed_loss(self, batch: Batch, adapt: bool = True) -> Tensor:
        """Return the loss summed over the batch's requests, with the interaction's penalty."""
        return self.dense_loss(self.tables.look_up(batch.lookups), batch, adapt)

    def dense_loss(self, values: Mapping[str, Tensor], batch: Batch, adapt: bool = True) -> Tensor:
        """Return `summed_loss`, given the values of the batch's rows. All of this compiles to one graph."""
        inputs = self.network.inputs
        embedded, users, terms = inputs(batch, inputs.compose(values, batch.lookups, batch.bags)), None, []
        if batch.negatives is not None:
            users = self.network.users(embedded)
            terms.append(catalogue_loss(users, embedded.items, embedded.fields[ITEM], batch, self.spec.model.item_l2))
        # The catalogue's loss is all that a dot product needs. Any other interaction learns on each request's own list.
        if batch.negatives is None or not self.spec.is_dot:
            outputs = self._outputs(embedded, adapt, True, users)
            terms.append(summed_loss(outputs, batch, self.spec.schema, self._losses))
        terms += self.network.interaction.penalties(embedded)
        return sum(terms[1:], start=terms[0])
