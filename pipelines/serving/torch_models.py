"""An export's weights as torch models, which on a CPU share the memory of its tables."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...modules.embeddings.codes import Codebook, CodedTable
from ...modules.embeddings.replicated import ReplicatedTables
from ...modules.embeddings.tables import Tables
from ...modules.model import Model
from ...modules.spec import ModelSpec
from .scorer import Scorer, collator_of
from .stored_model import StoredModel, Weights


def build_exported(spec: ModelSpec, tables: Mapping[str, Tensor], coded: CodedTable | None = None) -> Model:
    """Build a model for scoring around whole tables. Its dense weights are still random."""
    with torch.random.fork_rng([]):
        return Model(spec, Tables(ReplicatedTables(tables), coded=coded)).eval().requires_grad_(False)


def load_model(spec: ModelSpec, weights: Weights, device: torch.device) -> Model:
    """Build one member. Weights that do not fit the spec raise a `LookupError`."""
    stored = {name: torch.from_numpy(array).to(device) for name, array in weights.items()}
    tables, coded = {}, None
    for layout in spec.layouts:
        if layout.codes:
            codebook = Codebook(layout.codes, layout.dim)
            codebook.load_state_dict({name: stored.pop(f"codebook.{name}") for name in ("rotation", "centroids")})
            coded = CodedTable(layout.name, stored.pop(f"tables.{layout.name}.codes"), codebook)
        else:
            tables |= {table.name: stored.pop(f"tables.{table.name}.weight") for table in layout.tables}
    model = build_exported(spec, tables, coded).to(device)
    try:
        model.load_state_dict(stored | model.tables.state_dict(prefix="tables."))
    except RuntimeError as error:
        raise LookupError(str(error).splitlines()[-1].strip()) from error
    return model


def stored_names(model: Model) -> dict[str, str]:
    """Map each name in a model's `state_dict` to the one that an export stores it under."""
    names, tables = {name: name for name in model.state_dict()}, model.tables
    for number, table in enumerate(tables.replicated.names):
        names[f"tables.replicated.weights.{number}"] = f"tables.{table}.weight"
    if tables.coded is not None:
        names["tables.coded.codes"] = f"tables.{tables.coded.name}.codes"
        names |= {f"tables.coded.codebook.{name}": f"codebook.{name}" for name in tables.coded.codebook.state_dict()}
    return names


def torch_scorer(stored: StoredModel, device: str) -> Scorer:
    """Make the scorer of an export."""
    spec, where = stored.spec, torch.device(device)
    collator = collator_of(spec, stored.catalogue, stored.row_maps)
    return Scorer([load_model(spec, weights, where) for weights in stored.members], collator, where, cache_items=True)
