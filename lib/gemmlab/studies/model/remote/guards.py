"""Replicate a model's runtime checks for a compiler that would drop them.

XLA clamps an index that is out of range, and neither it nor TensorFlow Lite keeps assertions.
"""

from __future__ import annotations

from typing import Any, Sequence

from .dataflow import Check
from .graphs import (
    InlinedGraph,
    Node,
    NotApplicableError,
    Tensors,
    capture_inputs,
    copy_op,
    is_stateful_random_op,
    is_write,
    sort_topologically,
    tf,
)


def assert_in_range(is_in_range: Any) -> None:
    tf.raw_ops.Assert(condition=is_in_range, data=["an index or a label is out of range"])


class Guard:
    """Copies checks of `graph`, and the ops that they depend on, into the current graph.

    `graph` is that of `concrete`, and `arguments` are its inputs without the captured ones.
    """

    def __init__(self, concrete: Any, graph: InlinedGraph, arguments: Sequence[Any]) -> None:
        inputs = [*arguments, *capture_inputs(concrete)]
        self._copies: dict[Node, Tensors] = {node: [x] for node, x in zip(graph.inputs, inputs)}

    def _copy_node(self, root: Node, check: Check) -> Tensors:
        copies = self._copies
        for node in sort_topologically(
            [root], lambda x: () if x in copies else x.list_dependencies()
        ):
            if node.contains(is_write) or node.contains(is_stateful_random_op):
                raise NotApplicableError(
                    f"it would drop the errors that {check.node.type} raises, and that check "
                    f"cannot run first because it depends on the side effect of {node.type}"
                )
            if node not in copies:
                copies[node] = copy_op(node.op, [copies[x][index] for x, index in node.inputs])
        return copies[root]

    def check_indices(self, checks: Sequence[Check]) -> Any:
        """Return a scalar that tells whether the indices of `checks` are all in range."""
        results = []
        for check in checks:
            if check.indices:
                node, output_index = check.indices
                indices = tf.cast(self._copy_node(node, check)[output_index], tf.int64)
                is_valid = indices < check.index_bound
                if not check.node.type.startswith("UnsortedSegment"):  # These drop negative ids.
                    is_valid &= indices >= 0
                results.append(tf.reduce_all(is_valid))
        return tf.reduce_all(results) if results else tf.constant(True)

    def add_assertions(self, checks: Sequence[Check]) -> list[Any]:
        """Add ops that raise when `checks` would, and return them as control dependencies."""
        assert_in_range(self.check_indices(checks))
        for check in (x for x in checks if not x.indices):
            copies = self._copy_node(check.node, check)
            if outputs := [x for x in copies if x.dtype not in (tf.resource, tf.variant)]:
                # Without a stateful consumer, the op would be pruned.
                tf.raw_ops.Assert(condition=True, data=outputs)
        return [
            x for x in tf.compat.v1.get_default_graph().get_operations() if x.op_def.is_stateful
        ]
