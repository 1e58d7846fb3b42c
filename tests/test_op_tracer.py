"""Tracing does not change a program's behavior, and each matmul is counted or reported."""

import os
import subprocess
import sys

import pytest

import gemmlab
from conftest import ROOT, get_only_row, run_gemmlab
from gemmlab.params.readers.trace import parse_trace_records
from gemmlab.routes import tf
from gemmlab.worker import op_tracer

PROGRAM = ROOT / "tests/data/compiled_program.py"
ONEDNN_ON = {"TF_ENABLE_ONEDNN_OPTS": "1"}
GROUPED_CONVOLUTION_MODEL = """
import keras
import tensorflow as tf

def build():
    layers = keras.layers
    convolution = layers.Conv2D(8, 3, groups=2, data_format="channels_first")
    images = keras.Input((4, 6, 6))
    model = keras.Sequential([images, convolution, layers.Flatten(), layers.Dense(2)])

    def compute_gradients(images):
        with tf.GradientTape() as tape:
            loss = model(images) ** 2
        return tape.gradient(loss, model.trainable_variables)

    return compute_gradients, [tf.random.stateless_normal((3, 4, 6, 6), seed=[1, 2])]
"""


def trace_call(function, *arguments):
    return parse_trace_records(op_tracer.trace_call(lambda: function(*arguments)))


def get_weights(shape_counts):
    return {str(shape): weight for (shape, _), weight in shape_counts.weights.items()}


@pytest.fixture(scope="module")
def traced_run(tmp_path_factory):
    path = tmp_path_factory.mktemp("watched") / "shapes.csv"
    process = run_gemmlab("shapes", "--out", path, "--", sys.executable, PROGRAM, env=ONEDNN_ON)
    return process, path


@pytest.mark.worker
def test_tracing_preserves_output_bits(traced_run):
    environment = {**os.environ, **ONEDNN_ON}
    expected = subprocess.check_output([sys.executable, PROGRAM], env=environment, text=True)
    process, _ = traced_run
    assert process.returncode == 0, process.stderr
    assert process.stdout == expected


@pytest.mark.worker
def test_matmuls_in_compiled_loops_branches_and_gradients_are_counted(traced_run):
    _, path = traced_run
    rows = (line.split(",f32,") for line in path.read_text().splitlines()[1:])
    assert {shape: int(weight) for shape, weight in rows} == {
        "3x3@3x3": 1,
        **{"5x24@24x24": 3, "6x24@24x24": 1, "1x24@24x24T": 5},
        **{"7x8@7x8T": 1, "7x7T@7x8": 1, "7x7@7x8": 1},
        "9x2@4x2T": 1,
        "10x64@64x64": 2,
    }


@pytest.mark.worker
def test_matmuls_in_tf_data_and_tensorflow_lite_are_reported(traced_run):
    process, _ = traced_run
    assert "tf.data transformations with matmuls, which cannot be counted (2)" in process.stderr
    assert "TensorFlow Lite interpreter, whose matmuls cannot be counted (1)" in process.stderr


@pytest.mark.worker
def test_model_study_measures_a_model_that_needs_xla(tmp_path):
    (tmp_path / "model.py").write_text(GROUPED_CONVOLUTION_MODEL)
    run = gemmlab.run_study(
        "model",
        out=tmp_path / "run",
        model=f"{tmp_path / 'model.py'}:build",
        variants="xla",
        onednn="default",
        threads="default",
        inter_threads="default",
        devices="cpu",
        budget=0.1,
        ceilings=False,
    )
    assert get_only_row(run.results, variant="xla").status == "ok"
    assert set(run.results["status"]) == {"ok"}


def test_einsum_keeps_its_transposes():
    def run_einsums():
        tf.einsum("ij,kj->ik", tf.ones((48, 320)), tf.ones((96, 320)))
        tf.einsum("ji,jk->ik", tf.ones((321, 48)), tf.ones((321, 96)))

    assert get_weights(trace_call(run_einsums)) == {"48x320@96x320T": 1, "321x48T@321x96": 1}


def test_uncountable_matmuls_in_a_compiled_function_are_reported():
    @tf.function(jit_compile=True, autograph=False)
    def multiply_in_condition(matrix):
        return tf.while_loop(lambda y: (y @ y)[0, 0] < 9, lambda y: [y + 1], [matrix @ matrix])

    @tf.function(jit_compile=True, autograph=False)
    def multiply_growing_slices(matrix):
        def add_slice(index, total):
            rows = tf.boolean_mask(matrix, tf.range(3) < index)
            return index + 2, total + tf.reduce_sum(rows @ matrix)

        return tf.while_loop(
            lambda index, _: index < 4, add_slice, [1, tf.reduce_sum(matrix @ matrix)]
        )

    for function in (multiply_in_condition, multiply_growing_slices):
        shape_counts = trace_call(function, tf.eye(3))
        assert get_weights(shape_counts) == {"3x3@3x3": 1}
        assert "matmuls cannot be counted" in next(shape_counts.iter_warnings())


def test_error_of_a_matmul_reaches_the_program_and_adds_no_shape():
    multiply = tf.function(lambda x: x @ x, input_signature=[tf.TensorSpec((None, None))])

    def multiply_twice():
        multiply(tf.ones((2, 2)))
        with pytest.raises(tf.errors.InvalidArgumentError):
            multiply(tf.ones((2, 3)))

    assert get_weights(trace_call(multiply_twice)) == {"2x2@2x2": 1}


@pytest.mark.parametrize("padding", ["SAME", "VALID", [[0, 0], [1, 2], [0, 3], [0, 0]]])
@pytest.mark.parametrize(("strides", "dilations"), [((2, 3), 1), (1, (2, 3))])
def test_convolution_multiply_adds_match_in_graph_and_eager_mode(padding, strides, dilations):
    def convolve(image):
        return tf.nn.conv2d(image, tf.ones((3, 2, 4, 5)), strides, padding, dilations=dilations)

    image = tf.ones((2, 9, 11, 4))
    expected = {"convolutions": int(tf.size(convolve(image))) * 3 * 2 * 4}
    assert trace_call(convolve, image).skipped_multiply_adds == expected
    assert (
        trace_call(tf.function(convolve, autograph=False), image).skipped_multiply_adds == expected
    )
