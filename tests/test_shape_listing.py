import pytest

import gemmlab
from gemmlab.params.shape_files import read_shapes_file
from gemmlab.params.shapes import parse_shape
from gemmlab.routes import tf


def list_shape_weights(function, *shapes, **options):
    frame = gemmlab.list_shapes(function, *map(tf.TensorSpec, shapes), **options)
    return dict(zip(frame["shape"], frame["weight"], strict=True))


def test_keras_model_is_written_as_shapes_file(tmp_path):
    layers = tf.keras.layers
    model = tf.keras.Sequential([tf.keras.Input((8, 6)), layers.LSTM(5), layers.Dense(3)])
    weights = list_shape_weights(model, (4, 8, 6), path=tmp_path / "mine.csv")
    assert weights["4x5@5x20"] == 8  # One for each time step.
    assert weights["4x5@5x3"] == 1
    written = read_shapes_file(tmp_path / "mine.csv").weights
    assert written == {(parse_shape(shape), ""): weights[shape] for shape in weights}


def test_nested_functions_loops_and_branches_are_counted():
    square = tf.function(lambda x: x @ x, jit_compile=True, autograph=False)

    @tf.function
    def program(x):
        for _ in tf.range(7):
            for _ in tf.range(1, 6, 2):
                x = square(x)
        tf.matmul(x[:1], x)  # Unused, so TensorFlow never runs it.
        return tf.cond(
            tf.constant(3) > 0, lambda: tf.matmul(x[:2], x, transpose_b=True), lambda: x[:2]
        )

    assert list_shape_weights(program, (4, 4)) == {"4x4@4x4": 21, "2x4@4x4T": 1}
    assert list_shape_weights(program.get_concrete_function(tf.TensorSpec((4, 4))))["4x4@4x4"] == 21


def test_training_step_lists_gradient_matmuls_without_running():
    weights = tf.Variable(tf.ones((6, 3)))

    def train_step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(x @ weights)
        weights.assign_sub(tape.gradient(loss, weights))

    assert list_shape_weights(train_step, (4, 6))["4x6T@4x3"] == 1
    assert (weights.numpy() == 1).all()


@pytest.mark.parametrize(
    ("equation", "a", "b", "shape"),
    [
        ("bthd,bshd->bhts", (2, 5, 3, 4), (2, 7, 3, 4), "6x5x4@6x7x4T"),
        ("ij,kj->ik", (5, 4), (7, 4), "5x4@7x4T"),
        ("ji,jk->ik", (4, 5), (4, 7), "4x5T@4x7"),
        ("bij,bjk->bki", (2, 5, 4), (2, 4, 7), "2x5x4@2x4x7"),
        ("k,kn->n", (4,), (4, 3), "1x4@4x3"),
        ("...k,kn->...n", (2, 5, 4), (4, 3), "10x4@4x3"),
    ],
)
def test_einsum_is_listed_as_equivalent_matmul(equation, a, b, shape):
    assert list_shape_weights(lambda x, y: tf.einsum(equation, x, y), a, b) == {shape: 1}


def test_data_dependent_control_flow_is_counted_on_example_tensors():
    def square_until_small(x):
        return tf.while_loop(lambda x: x[0, 0] > 0.01, lambda x: [x @ x], [x])

    def multiply_by_sign(x):
        return tf.cond(x[0, 0] > 0, lambda: x[:1] @ x, lambda: (x @ x)[:1])

    example = tf.eye(2) / 2
    assert gemmlab.list_shapes(square_until_small, example).values.tolist() == [["2x2@2x2", 3]]
    assert gemmlab.list_shapes(multiply_by_sign, example).values.tolist() == [["1x2@2x2", 1]]
    for function in (square_until_small, multiply_by_sign):
        with pytest.raises(gemmlab.InputError, match=r"depends on the data\. Give example tensors"):
            list_shape_weights(function, (2, 2))


def test_uncountable_ops_and_invalid_inputs_are_reported():
    def convolve_and_multiply(image, x):
        return tf.nn.conv2d(image, tf.ones((1, 1, 2, 3)), 1, "SAME"), x @ x

    with pytest.warns(UserWarning, match=r"convolutions \(1, 75% of the multiply-adds"):
        assert list_shape_weights(convolve_and_multiply, (1, 2, 2, 2), (2, 2)) == {"2x2@2x2": 1}
    with pytest.raises(gemmlab.InputError, match=r"\(None, 2\).*every dimension is fixed"):
        list_shape_weights(lambda x, y: (x @ y, y @ y), (None, 2), (2, 2))
    with pytest.raises(gemmlab.InputError, match="not str"):
        gemmlab.list_shapes("model.keras")
