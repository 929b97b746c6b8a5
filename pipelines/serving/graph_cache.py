"""Graphs for an export that has none. They are traced when it is first loaded, and kept in the user's cache folder."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from ...data.errors import QuorankError
from ...data.folders import replacing
from .graph_file import GRAPHS, Graph, unpack
from .manifest import ExportManifest
from .stored_model import StoredModel

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cached_graphs(manifest: ExportManifest, stored: StoredModel) -> dict[str, Graph]:
    """Return an export's graphs. Where the cache is damaged or cannot be written, they are only traced again."""
    key = hashlib.sha256(manifest.model_dump_json(include={"spec", "weights", "files"}).encode()).hexdigest()[:32]
    path = _cache_folder() / f"{key}-{GRAPHS}"
    with suppress(OSError):
        kept = path.read_bytes()
        # A zip file's own checksums leave out its list of names, and without its adapted graph a model still scores.
        if kept == _sealed(content := kept[:-_CHECKSUM_BYTES]):
            return unpack(content)
    from .graph_tracing import trace_graphs

    content = trace_graphs(stored)
    # A user with no home folder has no cache.
    if path.is_absolute():
        with suppress(OSError, QuorankError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                draft.write_bytes(_sealed(content))
    return unpack(content)


def _cache_folder() -> Path:
    """A relative `XDG_CACHE_HOME` is ignored, as its specification asks."""
    given = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (given if given.is_absolute() else Path(os.path.expanduser("~/.cache"))) / "quorank"  # noqa: PTH111 (works with no home)


def _sealed(content: bytes) -> bytes:
    return content + hashlib.sha256(content).digest()
