"""The matmul routes and the drop-in replacement for `tf.matmul`, on real TensorFlow."""

import json
import warnings
from functools import partial

import numpy as np
import pytest

import gemmlab
from gemmlab import routes
from gemmlab.params.shapes import parse_shape
from gemmlab.worker.matmul import apply_transposes
from gemmlab.worker.operands import generate_random_array
from gemmlab.worker.spec import Case, Setup
from gemmlab.worker.table_keys import create_signature
from gemmlab.worker.validation import compute_tolerance, validate_matmul

tf = routes.tf
CASES = [
    ("1x40@40x70", "f32"),
    ("40x70T@40x1", "f64"),
    ("5x1@7x1T", "i32"),
    ("3x4x2T@1x5x4T", "f32"),
    ("2x4@3x1x4x5", "c64"),
    ("3x1x2x4@2x1x4T", "f64"),
    ("2x3x4T@2x3x2", "c128"),
    ("70x40@40x3", "f16"),
    ("40x70T@40x3", "f16"),
    ("3x40@70x40T", "f16"),
    ("40x3T@40x70", "bf16"),
]


@pytest.fixture(autouse=True)
def cpu_with_small_blocks(monkeypatch):
    monkeypatch.setattr(routes, "BLOCK_ELEMENTS", 1000)
    with tf.device("/CPU:0"):
        yield


def create_example(shape_text, dtype="f32"):
    """Return the case, its tuning table key, and random operands as arrays and as tensors."""
    case = Case(parse_shape(shape_text), dtype)
    matmul_key = create_signature(case, Setup())
    arrays = [
        generate_random_array(axes, dtype, "normal", operand_index)
        for operand_index, axes in enumerate(matmul_key[:2])
    ]
    return case, matmul_key, arrays, [tf.cast(tf.constant(x), matmul_key.dtype) for x in arrays]


def get_op_types(function, *args, **options):
    """Return the op types in the graph of `function`, including those of nested functions."""
    traced = tf.function(function, autograph=False, **options).get_concrete_function(*args)
    graph = traced.graph.as_graph_def()
    return {
        node.op
        for node in (
            *graph.node,
            *(
                nested_node
                for nested_function in graph.library.function
                for nested_node in nested_function.node_def
            ),
        )
    }


@pytest.mark.parametrize(("shape_text", "dtype"), CASES)
def test_applicable_routes_compute_correct_matmul(shape_text, dtype):
    case, matmul_key, arrays, tensors = create_example(shape_text, dtype)
    for name in routes.list_applicable_routes(matmul_key):
        output = routes.bind_route(name, matmul_key)(*tensors)
        assert output.dtype == tensors[0].dtype, name
        values, max_error = (
            output.numpy().astype(arrays[0].dtype),
            compute_tolerance(dtype, matmul_key.k),
        )
        validation_result = validate_matmul(
            *apply_transposes(case, arrays), values, dtype, max_error
        )
        assert not validation_result.problem, name


def test_cases_cover_all_routes():
    covered = {
        name for case in CASES for name in routes.list_applicable_routes(create_example(*case)[1])
    }
    assert covered == set(routes.ROUTES)


def compute_derivatives(multiply, a, b):
    """Return the value, both gradients, second derivatives and a forward-mode derivative."""
    with tf.GradientTape() as outer:
        outer.watch([a, b])
        with tf.GradientTape() as inner:
            inner.watch([a, b])
            value = multiply(a, b)
            loss = tf.reduce_sum(value * value)
        gradients = inner.gradient(loss, [a, b])
        penalty = tf.reduce_sum(gradients[0] * gradients[0])
    with tf.autodiff.ForwardAccumulator([a, b], [a * a, b + 1]) as accumulator:
        forward_value = multiply(a, b)
    return [value, *gradients, *outer.gradient(penalty, [a, b]), accumulator.jvp(forward_value)]


@pytest.mark.parametrize(
    ("shape_text", "dtype", "route"),
    [
        ("3x2x4@4x5", "f64", "xla_folded"),
        ("4x2T@3x4x5", "c128", "folded"),
        ("4x2T@3x4T", "c128", "real_products"),
        ("3x2x4@5x4T", "c128", "xla_real_products"),
        ("3x1x2x4@2x1x4T", "f64", "xla_unrolled"),
        ("4x2T@3x4T", "f64", "swapped"),
    ],
)
def test_route_derivatives_match_tf_matmul(shape_text, dtype, route):
    _, matmul_key, _, tensors = create_example(shape_text, dtype)
    matmul = routes.create_drop_in_matmul({matmul_key: route})

    def call_tuned_matmul(a, b):
        return matmul(a, b, *matmul_key[2:4])

    expected = compute_derivatives(lambda a, b: tf.matmul(a, b, *matmul_key[2:4]), *tensors)
    for actual in (
        compute_derivatives(call_tuned_matmul, *tensors),
        compute_derivatives(tf.function(call_tuned_matmul), *tensors),
        tf.function(lambda a, b: compute_derivatives(call_tuned_matmul, a, b), autograph=False)(
            *tensors
        ),
    ):
        for value, expected_value in zip(actual, expected, strict=True):
            np.testing.assert_allclose(value, expected_value, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("flags", [("adjoint_a", "adjoint_b"), ("transpose_a", "adjoint_b")])
def test_adjoint_uses_route_of_transpose(flags):
    _, matmul_key, _, tensors = create_example("4x2T@3x4T", "c128")
    options = dict.fromkeys(flags, True)
    matmul = routes.create_drop_in_matmul({matmul_key: "real_products"})
    assert "Complex" in get_op_types(lambda a, b: matmul(a, b, **options), *tensors)
    actual, expected = (
        compute_derivatives(partial(function, **options), *tensors)
        for function in (matmul, tf.matmul)
    )
    for value, expected_value in zip(actual, expected, strict=True):
        np.testing.assert_allclose(value, expected_value, rtol=1e-9, atol=1e-9)
    with pytest.raises(ValueError, match="Only one of"):
        matmul(*tensors, transpose_a=True, adjoint_a=True, adjoint_b=True)


def test_real_products_route_preserves_small_imaginary_part():
    _, matmul_key, arrays, _ = create_example("8x64@64x8", "c64")
    a, b = (x.real + np.complex64(1e-6j) * x.imag for x in arrays)
    actual = routes.bind_route("real_products", matmul_key)(tf.constant(a), tf.constant(b)).numpy()
    exact = (a.astype(complex) @ b).imag
    assert np.linalg.norm(actual.imag - exact) < 1e-6 * np.linalg.norm(exact)


def write_table(path, route="einsum", shape_text="2x3@3x4", **changes):
    fingerprint = routes.get_fingerprint()
    for part, fields in changes.items():
        fingerprint[part].update(fields)
    entry = {**create_example(shape_text)[1]._asdict(), "route": route}
    path.write_text(
        json.dumps({"format": 1, "tables": [{"holds_for": fingerprint, "winners": [entry]}]})
    )
    return path


@pytest.fixture
def matmul(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", routes.TuningWarning)
        return gemmlab.tuned_matmul(write_table(tmp_path / "tuning.json"))


def test_routed_matmul_keeps_op_name(matmul):
    with tf.Graph().as_default() as graph:
        assert matmul(tf.ones((2, 3)), tf.ones((3, 4)), name="logits").name == "logits:0"
    assert "Einsum" in str(graph.as_graph_def())


def test_inaccurate_stored_route_is_not_used(tmp_path):
    table = write_table(tmp_path / "tuning.json", "xla", "4x60000@60000x4")
    with pytest.warns(routes.TuningWarning, match="loses accuracy"):
        matmul = gemmlab.tuned_matmul(table)
    a, b = tf.fill((4, 60000), 0.1), tf.fill((60000, 4), 0.1)
    assert np.array_equal(matmul(a, b), tf.matmul(a, b))


def test_route_applies_to_tensors_variables_and_arrays(matmul):
    _, _, (a, b), (tensor_a, tensor_b) = create_example("2x3@3x4")
    variable = tf.Variable(b)
    assert "Einsum" in get_op_types(matmul, tensor_a, tensor_b)
    assert "Einsum" in get_op_types(
        lambda x: matmul(x, variable, name="y", adjoint_a=False), tensor_a
    )
    assert "Einsum" in get_op_types(lambda y: matmul(a, y), tensor_b)
    with tf.GradientTape() as tape:
        result = matmul(a=tensor_a, b=variable)
    np.testing.assert_allclose(result, a @ b, rtol=1e-5)
    np.testing.assert_allclose(tape.gradient(result, variable), a.T @ np.ones((2, 4)), rtol=1e-5)


def test_route_applies_to_eager_calls(monkeypatch):
    marker_route = routes.Route(
        lambda a, b, matmul_key: tf.fill(matmul_key.output_shape, 7.0), lambda _: True
    )
    monkeypatch.setitem(routes.ROUTES, "marked", marker_route)
    _, matmul_key, _, tensors = create_example("2x3@3x4")
    assert (routes.create_drop_in_matmul({matmul_key: "marked"})(*tensors).numpy() == 7).all()


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_route_applies_only_in_selected_mode(monkeypatch, mode):
    marker_route = routes.Route(
        lambda a, b, matmul_key: tf.fill(matmul_key.output_shape, 7.0), lambda _: True
    )
    monkeypatch.setitem(routes.ROUTES, "marked", marker_route)
    _, matmul_key, _, tensors = create_example("2x3@3x4")
    matmul = routes.create_drop_in_matmul({matmul_key: "marked"}, {matmul_key: [mode]})
    calls = {"eager": matmul, "graph": tf.function(matmul)}
    assert [name for name, call in calls.items() if (call(*tensors).numpy() == 7).all()] == [mode]


def test_unlisted_calls_fall_back_to_tf_matmul(matmul):
    a, b = create_example("2x3@3x4")[3]
    for arguments in (
        (tf.ones((5, 3)), b),
        (tf.cast(a, tf.float64), tf.cast(b, tf.float64)),
        (tf.TensorSpec((None, 3)), b),
        (tf.TensorSpec(None), b),
    ):
        assert "Einsum" not in get_op_types(matmul, *arguments)
    assert "Einsum" not in get_op_types(matmul, a, b, jit_compile=True)
    assert "SparseMatMul" in get_op_types(lambda a, b: matmul(a, b, a_is_sparse=True), a, b)
    assert matmul([[2.0]], [[3.0]]).numpy() == 6
    assert isinstance(matmul(tf.RaggedTensor.from_tensor(a[None]), b[None]), tf.RaggedTensor)
    with pytest.raises(tf.errors.InvalidArgumentError):
        matmul(a, b, adjoint_a=True)
    with pytest.raises(tf.errors.InvalidArgumentError):
        matmul(a, tf.cast(b, tf.float64))


@pytest.mark.parametrize(
    "change",
    [{"machine": {"cpu": "Z80"}}, {"build": {"tensorflow": "1.0"}}, {"settings": {"threads": 999}}],
)
def test_table_from_other_environment_warns_once_and_is_ignored(tmp_path, change):
    ((name, value),) = next(iter(change.values())).items()
    with pytest.warns(routes.TuningWarning, match=f"{name} was {value}") as caught:
        matmul = gemmlab.tuned_matmul(write_table(tmp_path / "tuning.json", **change))
        traced = [get_op_types(matmul, *create_example("2x3@3x4")[3]) for _ in range(2)]
    assert sum(warning.category is routes.TuningWarning for warning in caught) == 1
    assert all("MatMul" in ops and "Einsum" not in ops for ops in traced)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("{", "Expecting"),
        ("[]", "indices"),
        ("{}", "no 'format'"),
        ('{"format": 2}', "format is 2"),
    ],
)
def test_corrupt_table_is_rejected_with_cause(tmp_path, text, expected_message):
    (tmp_path / "t.json").write_text(text)
    with pytest.raises(
        ValueError, match=f"t.json is not a usable tuning table.*{expected_message}"
    ):
        gemmlab.tuned_matmul(tmp_path / "t.json")


def test_table_with_unknown_route_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="lacks: strassen"):
        gemmlab.tuned_matmul(write_table(tmp_path / "tuning.json", route="strassen"))
