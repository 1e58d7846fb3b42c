"""Identify a model by its graph, independently of wrappers and weight values."""

from __future__ import annotations

import hashlib
from typing import Any

from .graphs import InlinedGraph, Node, is_compiled, sort_topologically, tf

#: These vary with the process, the global seed or the names of ops.
_IGNORED_ATTRIBUTES = {
    *("seed", "seed2", "shared_name", "container", "token", "message", "metadata"),
    *("config", "config_proto", "executor_type", "output_shapes", "grad_a", "grad_b"),
}


def _describe_constant(op: Any) -> Any:
    """Return the dtype and value of `op`; for a floating-point array (a weight), only the shape."""
    tensor = op.outputs[0]
    if tensor.shape.rank and (tensor.dtype.is_floating or tensor.dtype.is_complex):
        return tensor.dtype.name, str(tensor.shape)
    return tensor.dtype.name, tf.make_ndarray(op.get_attr("value")).tolist()


def _describe_node(node: Node) -> Any:
    if node.type == "Const":
        return _describe_constant(node.op)
    node_def = node.op.node_def
    attributes = [
        (name, value.SerializeToString(deterministic=True))
        for name, value in sorted(node_def.attr.items())
        if not (name.startswith("_") or name in _IGNORED_ATTRIBUTES)
        if not (value.HasField("func") or value.list.func)
    ]
    bodies = [compute_fingerprint(body, is_body=True) for body in node.bodies]
    return node.type, attributes, is_compiled(node_def), bodies


def _list_dependencies(node: Node) -> list[Node]:
    """Return the dependencies of `node`, except an assertion's message, which has op names."""
    return [node.inputs[0].node] if node.type == "Assert" else node.list_dependencies()


def compute_fingerprint(graph: InlinedGraph, is_body: bool = False) -> str:
    """Hash the ops, their attributes and their connections.

    The order of the inputs counts only if `is_body`: a SavedModel sorts its inputs by name.
    """
    roots = [*(edge.node for edge in graph.outputs), *graph.side_effects]
    indices = {x: i for i, x in enumerate(sort_topologically(roots, _list_dependencies))}
    positions = {node: position for position, node in enumerate(graph.inputs)}
    descriptions: list[Any] = [[(indices[x.node], x.output_index) for x in graph.outputs]]
    for node in indices:
        if node in positions:
            tensor = node.op.outputs[0]
            shapes = str(tensor.shape), str(node.variable_shape)
            descriptions.append(positions[node] if is_body else (tensor.dtype.name, shapes))
        else:
            sources = [indices[x] for x in _list_dependencies(node)]
            descriptions.append(
                (_describe_node(node), sources, [x.output_index for x in node.inputs])
            )
    return hashlib.sha256(repr(descriptions).encode()).hexdigest()[:16]
