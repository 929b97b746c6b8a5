"""Scorers that have another's models, but know something else of every item or user."""

from copy import copy
from dataclasses import replace

import numpy as np

from ...data.schema import Feature
from ...data.vocabulary import UNKNOWN
from ..serving.scorer import Scorer


def without_ids(scorer: Scorer, ids: Feature) -> Scorer:
    """Let all items or all users read the rows of the unknown id, as new ones do. They keep their attributes."""
    collator, fields = copy(scorer.collator), []
    for field in collator.fields:
        if field.features[0].name == ids.name:
            rows = field.row_map.assignment
            field = field._replace(
                row_map=replace(field.row_map, assignment=np.broadcast_to(rows[UNKNOWN], rows.shape))
            )
        fields.append(field)
    collator.fields = fields
    return Scorer(scorer.models, collator, scorer.device)


def with_donors(scorer: Scorer, attribute: Feature, donors: np.ndarray) -> Scorer:
    """Give each item or user one attribute of its donor. There is one donor for each, or one for all."""
    collator, catalogue, name, arrays = copy(scorer.collator), scorer.collator.catalogue, attribute.name, {}
    if attribute.multi:
        cells = catalogue.cells(name, np.broadcast_to(donors, len(catalogue.array(f"{name}.offsets")) - 1))
        arrays = {f"{name}.values": cells.values, f"{name}.offsets": cells.offsets}
    for part in (f"{name}.values", f"{name}.numbers", attribute.vector_key):
        if part not in arrays and catalogue.has(part):
            arrays[part] = np.broadcast_to(catalogue.array(part)[donors], catalogue.array(part).shape)
    collator.catalogue = catalogue.with_arrays(arrays)
    return Scorer(scorer.models, collator, scorer.device)
