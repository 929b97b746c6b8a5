"""Read a user's file of labelled requests."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...data.errors import QuorankError
from ...data.featurizer.featurizer import Featurizer
from ...data.featurizer.request_file import RequestFile
from ...data.io.cells import SOURCE, Cells, category_text
from ...data.requests import MAX_SOURCES, RequestSet


def slice_labels(cells: Cells, column: str) -> np.ndarray:
    """Read the cells of a column that results are sliced by."""
    return np.array(category_text(cells, f"column {column!r}").fill_null("none").to_pylist(), str)


def labelled_parts(file: RequestFile, featurizer: Featurizer) -> Iterator[tuple[RequestSet, np.ndarray]]:
    """Featurise a file that was opened for `featurizer`. Yield its parts, with the file's row of each request."""
    location, sources, before = file.source.location, set[str](), 0
    for table in filter(len, file):
        if file.as_rows:
            requests, rows = featurizer.rows(table, labelled=True)
            rows = rows[requests.candidates.offsets[:-1]]
        else:
            requests, rows = featurizer.lists(table, labelled=True), np.arange(len(table))
        names = np.full(len(requests), "all")
        if SOURCE in table.column_names and featurizer.schema.has_history:
            names = slice_labels(table[SOURCE].take(rows), SOURCE)
            sources.update(names)
        if len(sources) > MAX_SOURCES:
            raise QuorankError(f"{location}: column 'source' has over {MAX_SOURCES} values to slice by; rename it")
        yield replace(requests, source=names), before + rows
        before += len(table)
        featurizer.tally["left out"] += int(np.count_nonzero(requests.candidates.lengths == 0))
    featurizer.require_known(featurizer.tally, location)
