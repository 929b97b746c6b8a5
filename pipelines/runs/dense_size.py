"""About how many dense weights a model has, which is few beside its tables. Imports no torch."""

from ...data.schema import Schema
from ...modules.spec import interaction_of
from ..settings import Settings, Stage


def _encoder(settings: Settings) -> int:
    """An encoder that is not listed is taken to be the size of a GRU."""
    dim, hidden, layers = settings.model.dim, settings.model.hidden, settings.model.layers
    gru = 3 * hidden * (dim + hidden) + hidden * dim
    return {
        "hybrid": gru + 2 * dim * (dim + hidden),
        "sasrec": layers * 2 * dim * (2 * dim + hidden),
        "hstu": layers * 5 * dim**2,
        "nextitnet": layers * 6 * dim**2,
        "srgnn": 14 * dim**2,
        "shan": 2 * dim**2,
        "mf": 0,
    }.get(settings.model.encoder, gru)


def _interaction(schema: Schema | None, settings: Settings) -> int:
    model, table = settings.model, settings.table
    name = interaction_of(schema, model, table) if schema else model.interaction
    packed = sum(feature.transform is not None for feature in schema.features) if schema else 0
    return {
        "dot": 0,
        "linear": 0,
        "dsn": 3 * packed * table.dim * table.hidden,
        "attention": 3 * model.dim**2 + model.hidden * (4 * model.dim + model.hidden),
    }.get(name, 2 * model.dim * model.head_hidden)


def dense_weights(schema: Schema | None, settings: Settings, stage: Stage) -> int:
    """Estimate the dense weights that a stage trains. With no schema the data is a log."""
    base = _interaction(schema, settings) + (_encoder(settings) if schema is None or schema.has_history else 0)
    if stage == "base":
        return base
    adapter = 20 * settings.adapter.dim**2
    return adapter if settings.adapter.schedule == "frozen" else base + adapter
