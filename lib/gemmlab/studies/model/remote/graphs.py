"""Inspect and copy traced TensorFlow graphs."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Iterator, List, NamedTuple, Optional, TypeVar

from .... import routes

tf = routes.tf
Tensors = List[Any]
#: Takes an op and its inputs. Returns replacement outputs, or None to keep the op.
Rewrite = Callable[[Any, Tensors], Optional[Tensors]]
Item = TypeVar("Item")

MATMULS = {
    "MatMul": ("transpose_a", "transpose_b"),
    **dict.fromkeys(("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), ("adj_x", "adj_y")),
}
CONTRACTIONS = {*MATMULS, "Einsum", "Conv2D", "Conv3D", "DepthwiseConv2dNative"}
CONTRACTIONS |= {"Conv2DBackpropInput", "Conv2DBackpropFilter"}
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_WRITES = (
    *("Assign", "ResourceApply", "ResourceScatter", "ResourceSparseApply", "ResourceStrided"),
    *("ResourceCountUpTo", "Rng", "StatefulRandom", "StatefulStandard", "StatefulTruncated"),
    *("StatefulUniform", "LookupTableInsert", "LookupTableRemove"),
)
#: TensorFlow marks these as stateful, but they have no side effect.
_READS = ("ReadVariableOp", "ResourceGather", "VariableShape", "LookupTableFind", "LookupTableSize")
_RANDOM_OPS = ("Random", "TruncatedNormal", "Multinomial", "StatelessShuffle")


class NotApplicableError(ValueError):
    """This function cannot be run in this variant."""


def get_function_graph(op: Any, name: str) -> Any:
    """Return the graph of the function `name` that `op` calls."""
    from tensorflow.python.framework.function_def_to_graph import function_def_to_graph

    graph = op.graph
    while graph._get_function(name) is None:
        graph = graph.outer_graph
    function = graph._get_function(name)
    if getattr(function, "graph", None) is not None:
        return function.graph
    with op.graph.as_default():
        return function_def_to_graph(
            getattr(function, "cached_definition", None) or function.definition
        )


def iter_callee_names(op: Any) -> Iterator[str]:
    """Yield the names of the functions that `op` calls, including loop parts and all branches."""
    for _, attribute in sorted(op.node_def.attr.items()):
        for callee in [attribute.func] if attribute.HasField("func") else attribute.list.func:
            yield callee.name


def list_node_defs(concrete: Any) -> list[Any]:
    """Return the `NodeDef`s of the function `concrete` and of all functions that it calls."""
    graph = concrete.graph.as_graph_def()
    return [*graph.node, *(node for callee in graph.library.function for node in callee.node_def)]


def is_compiled(node: Any) -> bool:
    """Return whether XLA compiles the function that the `NodeDef` `node` calls."""
    is_marked = "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b
    return bool(is_marked or node.op == "XlaCallModule")


def is_write(op_type: str) -> bool:
    return op_type.startswith(_WRITES)


def is_random_op(op_type: str) -> bool:
    return any(name in op_type for name in _RANDOM_OPS)


def is_stateful_random_op(op_type: str) -> bool:
    return is_random_op(op_type) and not op_type.startswith("Stateless")


def sort_topologically(
    roots: Iterable[Item], get_inputs: Callable[[Item], Iterable[Item]]
) -> list[Item]:
    """Return `roots` and their transitive inputs in depth-first postorder."""
    ordered: dict[Item, None] = {}
    visited: set[Item] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        item, is_expanded = stack.pop()
        if is_expanded:
            ordered[item] = None
        elif item not in visited:
            visited.add(item)
            stack += [(item, True), *((x, False) for x in reversed(list(get_inputs(item))))]
    return list(ordered)


def _evaluate_graph(
    graph: Any, inputs: list[Item], evaluate_op: Callable[[Any, list[Item]], list[Item]]
) -> list[Item]:
    """Apply `evaluate_op` to each op and its operands, with nested functions inlined."""
    values = {tensor.name: value for tensor, value in zip(graph.inputs, inputs)}
    # Differentiating a loop gives it inputs that were created after it.
    for op in sort_topologically(graph.get_operations(), lambda x: (y.op for y in x.inputs)):
        if op.outputs and op.outputs[0].name in values:
            continue
        operands = [values[x.name] for x in op.inputs]
        if op.type in _CALLS and not is_compiled(op.node_def):
            outputs = _evaluate_graph(
                get_function_graph(op, op.get_attr("f").name), operands, evaluate_op
            )
        else:
            outputs = evaluate_op(op, operands)
        values.update((tensor.name, value) for tensor, value in zip(op.outputs, outputs))
    return [values[x.name] for x in graph.outputs]


def copy_op(op: Any, inputs: Tensors, **types: Any) -> Tensors:
    """Copy `op` into the default graph with `inputs`, overriding the dtype attributes `types`."""
    graph, attributes = tf.compat.v1.get_default_graph(), dict(op.node_def.attr)
    for name in iter_callee_names(op):
        function = op.graph._get_function(name)
        if hasattr(function, "add_to_graph"):  # Before TensorFlow 2.13.
            function.add_to_graph(graph)
        else:
            graph._add_function_recursive(function)
    attributes.pop("_class", None)  # It names a node of the old graph.
    for name in types.keys() & attributes.keys():
        attributes[name] = tf.compat.v1.AttrValue(type=types[name].as_datatype_enum)
    with tf.device(op.device):
        outputs = graph.create_op(op.type, inputs, attrs=attributes, name=op.type).outputs
    for new, old in zip(outputs, op.outputs):
        new.set_shape(old.shape)
    return list(outputs)


def capture_inputs(concrete: Any) -> Tensors:
    """Capture the captured inputs of `concrete` into the graph that is being traced."""
    graph = tf.compat.v1.get_default_graph()
    for variable in concrete.variables:  # Otherwise a caller's gradients would omit it.
        graph.watch_variable(variable)
    return [graph.capture(x) for x in concrete.captured_inputs]


def replay_graph(graph: Any, inputs: Tensors, rewrite: Rewrite) -> Tensors:
    """Rebuild `graph` through `rewrite`, inlining calls. Loops and branches are not rewritten."""
    copies: dict[Any, Tensors] = {}

    def replay_op(op: Any, operands: Tensors) -> Tensors:
        # `tf.function` orders side effects automatically.
        with tf.control_dependencies([y for x in op.control_inputs for y in copies.get(x, ())]):
            copies[op] = rewrite(op, operands) or copy_op(op, operands)
        return copies[op]

    return _evaluate_graph(graph, inputs, replay_op)


def trace_function(function: Callable[..., Tensors], tensors: Tensors, xla: bool = False) -> Any:
    compiled = tf.function(function, jit_compile=xla or None, autograph=False)
    return compiled.get_concrete_function(*tensors)


class Edge(NamedTuple):
    node: Node
    output_index: int

    @property
    def tensor(self) -> Any:
        return self.node.op.outputs[self.output_index]


class Node:
    """An op of an `InlinedGraph`."""

    def __init__(self, op: Any, inputs: list[Edge]) -> None:
        self.op, self.inputs = op, inputs
        self.type: str = op.type
        #: The graphs of a loop, of branches or of a compiled call, in `iter_callee_names` order.
        self.bodies = [InlinedGraph(get_function_graph(op, name)) for name in iter_callee_names(op)]
        #: For each resource that it uses, the last node that wrote to it.
        self.prior_writes: list[Node] = []
        #: The static shape of the variable, if it is a captured handle.
        self.variable_shape: Any = None

    def contains(self, is_match: Callable[[str], bool]) -> bool:
        """Return whether `is_match` accepts its op type, or that of a node in its bodies."""
        inner_nodes = (node for body in self.bodies for node in body.nodes)
        return is_match(self.type) or any(node.contains(is_match) for node in inner_nodes)

    @property
    def has_side_effect(self) -> bool:
        if self.bodies:
            return any(body.side_effects for body in self.bodies)
        return bool(self.op.op_def.is_stateful) and not self.type.startswith(_READS)

    def list_dependencies(self) -> list[Node]:
        return [*(edge.node for edge in self.inputs), *self.prior_writes]


class InlinedGraph:
    """A graph without its function calls, identity ops and unused ops."""

    def __init__(self, graph: Any) -> None:
        self.inputs = [Node(x.op, []) for x in graph.inputs]
        self.side_effects: list[Node] = []
        last_writes: dict[Edge, Node] = {}

        def add_node(op: Any, operands: list[Edge]) -> list[Edge]:
            if op.type in ("Identity", "IdentityN"):
                return operands
            node = Node(op, operands)
            node.prior_writes = [last_writes[x] for x in operands if x in last_writes]
            if node.contains(is_write):
                last_writes.update((x, node) for x in operands if x.tensor.dtype == tf.resource)
            if node.has_side_effect:
                self.side_effects.append(node)
            return [Edge(node, index) for index in range(len(op.outputs))]

        self.outputs = _evaluate_graph(graph, [Edge(x, 0) for x in self.inputs], add_node)
        roots = [*(x.node for x in self.outputs), *self.side_effects]
        #: In topological order. It includes the inputs that are used.
        self.nodes = sort_topologically(roots, Node.list_dependencies)

    @classmethod
    def from_function(cls, concrete: Any) -> InlinedGraph:
        graph = cls(concrete.graph)
        shapes = {id(x.handle): x.shape for x in concrete.variables}
        for node, captured in zip(graph.inputs[::-1], concrete.captured_inputs[::-1]):
            node.variable_shape = shapes.get(id(captured))
        return graph

    def contains(self, is_match: Callable[[str], bool]) -> bool:
        return any(node.contains(is_match) for node in self.nodes)
