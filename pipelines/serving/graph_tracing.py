"""Trace an export's model once, and cut the trace into the graphs that rank."""

import io
import re
from collections.abc import Collection, Sequence

import onnx
import torch
from onnx import GraphProto, NodeProto, TensorProto, helper

from ...data.requests import PADDING
from .graph_file import ADAPTED, BASE, OF_ITEMS, USERS, Graph, pack
from .graph_inputs import CANDIDATES, ITEMS
from .stored_model import StoredModel
from .traceable import COMPOSED_AHEAD, Tensors, Traceable
from .tracing import trace


def trace_graphs(stored: StoredModel) -> bytes:
    """Return the content of a model's file of graphs, which is empty if the model does what ONNX cannot."""
    traceable, file = Traceable(stored, stand_ins=True), io.BytesIO()
    examples, outputs = traceable.examples(), [BASE] if stored.spec.adapter is None else [BASE, ADAPTED]
    outputs += [USERS] if stored.spec.retrieves else []

    def scores(given: Tensors) -> tuple:
        embedded = traceable.embed(given, given[CANDIDATES] != PADDING)
        return tuple(
            traceable.users(embedded) if n == USERS else traceable.score(embedded, n == ADAPTED) for n in outputs
        )

    try:
        trace(traceable, scores, examples, outputs, file, with_weights=False)
    except torch.onnx.OnnxExporterError:
        return pack({})
    model = onnx.load_from_string(file.getvalue())
    _rename(model.graph, {f"held.{own}": name for own, name in traceable.names.items()})
    of_items = _of_items_alone(model.graph, examples.keys() - {ITEMS})
    graphs, cached, names = {}, dict[str, None](), traceable.names.values()
    # A session copies its constants, so the tables and their like stay inputs, unless they are small.
    dense = {name for name in names if re.match(r"\d+/(?!tables\.)", name)}
    small = {name for name in names if stored.array(name).size <= COMPOSED_AHEAD}
    for name in outputs:
        nodes, inputs = _needed(model.graph, [name], of_items)
        cached |= dict.fromkeys(own for own in inputs if own in of_items)
        graphs[name] = _graph(model, nodes, inputs, [name], dense | small)
    if cached:
        # A file of new items changes the sizes of the catalogue and of the row assignments.
        graphs[OF_ITEMS] = _graph(model, *_needed(model.graph, list(cached), ()), list(cached), dense)
    return pack(graphs)


def _rename(graph: GraphProto, names: dict[str, str]) -> None:
    """Give the weights their stored names, and drop the nodes' own, which are most of the file."""
    for value in graph.input:
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.ClearField("name")


def _of_items_alone(graph: GraphProto, of_requests: set[str]) -> set[str]:
    """Find the values that come from the items and from no request. Each has a row for each item."""
    of_items, of_requests = {ITEMS}, set(of_requests)
    for node in graph.node:
        if not of_requests.isdisjoint(node.input):
            of_requests.update(node.output)
        elif not of_items.isdisjoint(node.input) and node.op_type != "Shape":
            of_items.update(node.output)
    return of_items


def _needed(graph: GraphProto, outputs: Sequence[str], given: Collection[str]) -> tuple[list[NodeProto], list[str]]:
    """Return the nodes that the outputs need if some values are `given`, and the values that those start from."""
    wanted, nodes = set(outputs), []
    for node in reversed(graph.node):
        if any(name in wanted and name not in given for name in node.output):
            nodes.append(node)
            wanted.update(node.input)
    # The empty name stands for an optional input that is left out.
    return nodes[::-1], sorted(wanted.difference([""], *(node.output for node in nodes)))


def _graph(
    whole: onnx.ModelProto, nodes: list[NodeProto], inputs: list[str], outputs: list[str], constants: set[str]
) -> Graph:
    declared, variables, initializers = {value.name: value for value in whole.graph.input}, [], []
    for name in inputs:
        if name not in declared:
            variables.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [ITEMS, None]))
            continue
        kind = declared[name].type.tensor_type
        if name in constants:
            sizes = [size.dim_value for size in kind.shape.dim]
            tensor = TensorProto(name=name, data_type=kind.elem_type, dims=sizes, data_location=TensorProto.EXTERNAL)
            tensor.external_data.add(key="location", value="given-in-memory")
            initializers.append(tensor)
        elif "/" in name:
            sizes = [None, *(size.dim_value for size in kind.shape.dim[1:])]
            variables.append(helper.make_tensor_value_info(name, kind.elem_type, sizes))
        else:
            variables.append(declared[name])
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    graph = helper.make_graph(nodes, "quorank", variables, results, initializers)
    model = helper.make_model(graph, opset_imports=whole.opset_import, ir_version=whole.ir_version)
    return Graph(model.SerializeToString(), [tensor.name for tensor in initializers])
