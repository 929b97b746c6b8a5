"""Graphs for an export that has none. They are traced when it is first loaded, and kept in the user's cache folder."""

import hashlib
import os
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

from ...data.errors import QuorankError
from ...data.folders import replacing
from .graph_file import GRAPHS, Graph, unpack
from .manifest import ExportManifest
from .stored_model import StoredModel


def cached_graphs(manifest: ExportManifest, stored: StoredModel) -> dict[str, Graph]:
    """Return an export's graphs. Where the cache is damaged or cannot be written, they are only traced again."""
    key = hashlib.sha256(manifest.model_dump_json(include={"spec", "weights", "files"}).encode()).hexdigest()[:32]
    path = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "quorank", f"{key}-{GRAPHS}")  # noqa: PTH111 (works with no home)
    with suppress(OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
        return unpack(path.read_bytes())
    from .graph_tracing import trace_graphs

    content = trace_graphs(stored)
    with suppress(OSError, QuorankError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_bytes(content)
    return unpack(content)
