"""The file of graphs by which an export ranks without torch. It holds no weights, but names them."""

import io
import json
import zipfile
from typing import NamedTuple

VERSION = 2
"""Raise it when the graphs' inputs change. An export whose graphs have another is traced again."""
GRAPHS = f"graphs-{VERSION}.zip"
ADAPTED, BASE, USERS, OF_ITEMS = "adapted", "base", "users", "items"
"""The graphs' names. The last does the work that depends on an item alone, and the others take its results."""


class Graph(NamedTuple):
    """A graph is an ONNX model, and the names of the arrays that it must be given as constants."""

    onnx: bytes
    constants: list[str]


def pack(graphs: dict[str, Graph]) -> bytes:
    """Return the content of the file."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, graph in graphs.items():
            for suffix, part in (("onnx", graph.onnx), ("json", json.dumps(graph.constants))):
                # A plain name would be stored with the time, so that two exports of one run would differ.
                archive.writestr(zipfile.ZipInfo(f"{name}.{suffix}"), part, zipfile.ZIP_DEFLATED)
    return content.getvalue()


def unpack(content: bytes) -> dict[str, Graph]:
    """Read what `pack` made."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        names = [name.removesuffix(".onnx") for name in archive.namelist() if name.endswith(".onnx")]
        return {name: Graph(archive.read(f"{name}.onnx"), json.loads(archive.read(f"{name}.json"))) for name in names}
