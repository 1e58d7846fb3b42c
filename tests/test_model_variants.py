"""Building each variant of a function, and validating its outputs and variable updates."""

import json
import warnings

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import gemmlab
from gemmlab.routes import TuningWarning
from gemmlab.studies.model.plan import Variant
from gemmlab.studies.model.remote import (
    graphs,
    loaded_model,
    reference,
    tuning,
    validation,
    variants,
)
from gemmlab.studies.model.remote.validation import Effect, compare_effects
from gemmlab.worker.models import ModelError

X = tf.constant(np.random.default_rng(0).normal(size=(4, 8)), tf.float32)
BEST_ROUTES = {"float32 4x8@8x3": "einsum"}


@pytest.fixture(autouse=True)
def cpu_device_scope():
    with tf.device("/CPU:0"):
        yield


@pytest.fixture
def layer():
    dense = tf.keras.layers.Dense(3, kernel_initializer=tf.keras.initializers.GlorotNormal(1))
    dense.build(X.shape)
    return dense


def build_variant(variant, function, *examples, best_routes=None, keywords=None):
    flat_function = variants.FlatFunction(variants.as_tf_function(function), examples, keywords)
    return variants.build_variant(variant, flat_function, best_routes)


def get_op_types(function, *arguments):
    return {
        node.op
        for node in graphs.list_node_defs(tf.function(function).get_concrete_function(*arguments))
    }


@pytest.mark.parametrize(
    "variant", ["direct", "xla", "xla+frozen", "frozen+lite", "frozen+routes", "xla+bf16", "f16"]
)
def test_variant_preserves_input_and_output_structure(layer, variant):
    def function(batch, scale):
        y = layer(batch["x"]) * scale
        return {"y": y, "more": (batch["a"] + 1, None, tf.reduce_sum(y * y))}

    batch = {"x": X, "a": np.arange(3, dtype=np.float32)}
    tuned = build_variant(variant, function, batch, 2.0, best_routes=BEST_ROUTES)
    for arguments in (({**batch, "x": -X}, 2.0), (batch, 3.0), ({**batch, "x": X[:2]}, 2.0)):
        output, expected = tuned(*arguments), function(*arguments)
        tf.nest.assert_same_structure(output, expected)
        for x, y in zip(tf.nest.flatten(output), tf.nest.flatten(expected), strict=True):
            if y is not None:
                np.testing.assert_allclose(x, y, atol=0.5 if "16" in variant else 1e-4)


@pytest.mark.parametrize(
    ("variant", "reflects_update"), [("xla", True), ("routes", True), ("frozen", False)]
)
def test_only_frozen_variant_ignores_weight_update(layer, variant, reflects_update):
    tuned = build_variant(variant, layer, X, best_routes=BEST_ROUTES)
    initial_output = tuned(X)
    layer.bias.assign_add(tf.ones(3))
    np.testing.assert_allclose(tuned(X) - initial_output, float(reflects_update), atol=1e-5)


def test_routes_and_bf16_apply_to_keras_layer_and_saved_model(layer, tmp_path):
    module = tf.Module()
    module.weights = [x.value for x in layer.weights]
    module.call = tf.function(lambda x: layer(x), input_signature=[tf.TensorSpec((None, 8))])
    tf.saved_model.save(module, tmp_path)
    saved_model = tf.saved_model.load(tmp_path)
    for function in (layer, lambda x: saved_model.call(x)):
        routed = build_variant("routes", function, X, best_routes=BEST_ROUTES)
        assert "Einsum" in get_op_types(routed, X)
        np.testing.assert_allclose(routed(X), layer(X), atol=1e-5)
        assert 1e-4 < np.abs(build_variant("bf16", function, X)(X) - layer(X)).max() < 0.1


@pytest.mark.parametrize("variant", ["direct", "xla", "routes"])
def test_training_step_updates_once_per_call_and_not_during_build(layer, variant):
    def train_step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(x))
        layer.bias.assign_sub(tape.gradient(loss, layer.bias) * tf.sign(loss * loss))

    tuned = build_variant(variant, train_step, X, best_routes=BEST_ROUTES)
    assert (tuned(X), tuned(X)) == (None, None)
    assert layer.bias.numpy().tolist() == [-8] * 3
    with pytest.raises(graphs.NotApplicableError, match="updates variables"):
        build_variant("frozen", train_step, X)


def test_xla_dropout_mask_matches_plain_function():
    plain_dropout, xla_dropout = (tf.keras.layers.Dropout(0.5, seed=3) for _ in range(2))
    x = tf.ones([7, 33])
    tuned = build_variant("xla", lambda x: xla_dropout(x, training=True), x)
    masks = [tuned(x).numpy() for _ in range(2)]
    np.testing.assert_array_equal(masks, [plain_dropout(x, training=True) for _ in range(2)])
    assert not np.array_equal(*masks)


def test_variant_accepts_keywords_and_distinguishes_variable_arguments(layer):
    def function(shift, x, scale=1.0):
        return layer(x) * scale + shift

    example_variable, other_variable = tf.Variable(tf.zeros(3)), tf.Variable(tf.ones(3))
    tuned = build_variant("bf16", function, example_variable, keywords={"x": X, "scale": 2.0})
    assert 1e-4 < np.abs(tuned(example_variable, scale=2.0, x=X) - 2 * layer(X)).max() < 0.1
    np.testing.assert_allclose(tuned(other_variable, x=X, scale=2.0), 2 * layer(X) + 1, atol=1e-5)
    np.testing.assert_allclose(tuned(example_variable, x=X), layer(X), atol=1e-5)


@pytest.mark.parametrize("variant", ["xla", "frozen", "bf16"])
def test_variant_has_gradients_for_all_weights(layer, variant):
    def function(x):
        return tf.scan(lambda total, row: tf.tanh(total + row), layer(x))

    def compute_gradients(call):
        with tf.GradientTape() as tape:
            y = call(X)
        return tape.gradient(y, layer.trainable_variables)

    tuned = build_variant(variant, function, X)
    for actual_gradients in (
        compute_gradients(tuned),
        tf.function(lambda: compute_gradients(tuned))(),
    ):
        for x, y in zip(actual_gradients, compute_gradients(function), strict=True):
            np.testing.assert_allclose(x, y, atol=1e-5)


def test_rewritten_variant_has_gradients_in_outer_function(layer):
    tuned = build_variant("routes", layer, X, best_routes=BEST_ROUTES)
    outer = tf.function(lambda x: tuned(x)).get_concrete_function(X)
    with tf.GradientTape() as tape:
        y = outer(X)
    assert tape.gradient(y, layer.bias).numpy().tolist() == [4] * 3


def test_model_with_lookup_table_can_be_frozen():
    lookup, table = tf.keras.layers.StringLookup(vocabulary=["a", "b"]), tf.Variable(X)
    tokens = tf.constant(["b", "z"])
    tuned = build_variant("frozen", lambda x: tf.gather(table, lookup(x)), tokens)
    np.testing.assert_array_equal(tuned(tokens), X.numpy()[[2, 0]])
    with pytest.raises(graphs.NotApplicableError, match=r"Lite cannot convert it: .*LookupTable"):
        build_variant("frozen+lite", lambda x: tf.gather(table, lookup(x)), tokens)


def write_choice(variant, function, directory):
    """Write the `model.json` of a study that selected `variant`, and return its directory."""
    traits = tuning.compute_traits(variants.FlatFunction(tf.function(function), (X,)))
    choice = {"variant": variant, "routes": {}, "holds_for": variants.get_conditions()}
    model_json = {"format": tuning.CHOICES_FORMAT, "choices": [{**choice, "traits": traits}]}
    (directory / "model.json").write_text(json.dumps(model_json))
    return directory


def test_tuned_model_applies_only_to_measured_function_and_shapes(layer, tmp_path):
    run = write_choice("frozen", layer, tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error", TuningWarning)
        for example in (X, X.numpy(), tf.TensorSpec(X.shape)):
            tuned = gemmlab.tuned_model(run, lambda x, training: layer(x), example, training=False)
            assert not hasattr(tuned, "get_concrete_function")
    for function, example, expected_message in (
        (layer, X[:2], "input shapes"),
        (tf.keras.layers.Dense(5), X, "weights: 27 then, 45 now"),
        (lambda x: layer.bias.assign_add(layer(x)[0]), X, "updates"),
    ):
        with pytest.warns(TuningWarning, match=expected_message):
            assert hasattr(gemmlab.tuned_model(run, function, example), "get_concrete_function")
    with pytest.raises(ValueError, match="every dimension"):
        gemmlab.tuned_model(run, layer, tf.TensorSpec((None, 8)))


def test_tuned_model_creates_optimizer_variables_without_training(layer, tmp_path):
    def create_train_step(optimizer):
        def train_step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(layer(x))
            optimizer.apply_gradients([(tape.gradient(loss, layer.bias), layer.bias)])

        return train_step

    run = write_choice("xla", create_train_step(tf.keras.optimizers.Adam()), tmp_path)
    optimizer = tf.keras.optimizers.Adam()
    tuned = gemmlab.tuned_model(run, create_train_step(optimizer), X)
    assert not hasattr(tuned, "get_concrete_function") and not layer.bias.numpy().any()
    tuned(X)
    assert optimizer.iterations.numpy() == 1


EDGE_CASE_MODELS = """
import tensorflow as tf

def passes_its_state():
    return lambda total: total.assign_add([1.0]), (tf.Variable([0.0]),)

def reads_an_iterator():
    numbers = iter(tf.data.Dataset.range(9))
    return lambda: next(numbers), ()

def fails_in_the_graph():
    def function(index):
        return tf.gather(table, index)
    table = tf.Variable([1.0])
    return function, (tf.constant(9),)

def gives_nan():
    return tf.math.log, (-tf.ones(3),)

def is_partly_compiled():
    square = tf.function(lambda x: x @ x, jit_compile=True)
    return lambda x: tf.tanh(square(x)), (tf.eye(2),)
"""


@pytest.fixture
def load_model(tmp_path):
    (tmp_path / "odd.py").write_text(EDGE_CASE_MODELS)
    is_soft_placement = tf.config.get_soft_device_placement()
    yield lambda name: loaded_model.LoadedModel(f"{tmp_path}/odd.py:{name}", "null", 0)
    tf.config.set_soft_device_placement(is_soft_placement)
    tf.random.set_seed(None)


def test_variable_argument_is_tracked_as_state(load_model):
    model = load_model("passes_its_state")
    assert model.example_effect.state == [1] and not model.has_xla
    assert model.run_example(model.plain)[0].state == [1]
    assert load_model("is_partly_compiled").has_xla


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        ("reads_an_iterator", "two calls from the same weights differ"),
        ("gives_nan", "all NaN"),
        ("fails_in_the_graph", r"index\)`: InvalidArgumentError: indices = 9 is not in"),
    ],
)
def test_unmeasurable_model_raises_error_with_cause(load_model, name, expected_message):
    with pytest.raises(ModelError, match=expected_message):
        load_model(name)


def test_large_updates_do_not_hide_a_lost_small_update():
    start = [np.ones(4), np.array(0.0), np.zeros(400)]
    after = [np.full(4, 1.001), np.array(64.0), np.ones(400)]
    lost = Effect([], [start[0], *after[1:]])
    assert compare_effects(lost, Effect([], after), start, 1e-3).update_error == pytest.approx(1)


@pytest.mark.parametrize(("noisy_count", "is_accepted"), [(1, True), (50, False)])
def test_rounding_noise_is_tolerated_only_in_few_elements(noisy_count, is_accepted):
    def create_effect(noise):
        return Effect([], [np.full(100, 1e-3), np.full(noisy_count, noise)])

    start = [np.zeros(100), np.zeros(noisy_count)]
    actual, expected = create_effect(3e-12), create_effect(1e-12)
    assert compare_effects(actual, expected, start, 1e-3).problem
    difference = compare_effects(actual, expected, start, 1e-3, lambda: [create_effect(-1e-12)])
    assert not difference.problem
    assert difference.is_ill_conditioned != is_accepted


@pytest.mark.parametrize(("flipped_count", "is_mismatch"), [(1, False), (20, True)])
def test_few_sign_flips_under_noise_are_inconclusive(flipped_count, is_mismatch):
    def flip_updates(start, stop):
        indices = np.arange(10_000)
        return Effect([], [np.where((start <= indices) & (indices < stop), -1e-3, 1e-3)])

    actual, expected, start = flip_updates(0, flipped_count), flip_updates(0, 0), [np.zeros(10_000)]
    difference = compare_effects(actual, expected, start, 1e-3, lambda: [flip_updates(100, 200)])
    assert bool(difference.problem) == is_mismatch
    assert difference.is_ill_conditioned != is_mismatch


def test_effect_round_trips_through_json_for_all_dtypes():
    tensors = [tf.range(20_000.0), tf.cast(X, tf.bfloat16), X > 0, tf.constant([b"a\0", b""])]
    effect = Effect(reference.to_arrays([*tensors, tf.constant("b"), tf.zeros([0, 2])]), [])
    serialized = json.loads(json.dumps(validation.serialize_effect(effect)))
    assert compare_effects(validation.deserialize_effect(serialized), effect, [], 0) == (
        0,
        0,
        "",
        False,
    )


def test_tuned_model_from_other_machine_warns_and_falls_back(layer, tmp_path):
    conditions = variants.get_conditions()
    choice = {
        "variant": "frozen",
        "routes": {},
        "holds_for": {**conditions, "machine": {"cpu": "other"}},
    }
    (tmp_path / "model.json").write_text(json.dumps({"format": 1, "choices": [choice]}))
    with pytest.warns(TuningWarning, match="cpu was other"):
        assert hasattr(gemmlab.tuned_model(tmp_path, layer, X), "get_concrete_function")
    with pytest.raises(ValueError, match="not the result of a model study"):
        gemmlab.tuned_model(tmp_path / "absent", layer, X)


@given(st.floats(1e-6, 1), st.integers(0, 99))
def test_errors_are_relative_to_output_and_update_size(relative_error, seed):
    weights, step = np.random.default_rng(seed).normal(size=(2, 50)) * [[1], [1e-4]]
    expected = Effect([weights, step], [weights + step])
    actual = Effect([weights, step * (1 + relative_error)], [weights + step * (1 - relative_error)])
    difference = compare_effects(actual, expected, [weights], 1e-3)
    assert difference.output_error == pytest.approx(relative_error)
    assert difference.update_error == pytest.approx(relative_error, rel=1e-3)
    assert compare_effects(expected, expected, [weights], 1e-3) == (0, 0, "", False)


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([1.0, np.nan], [1.0, 2.0], np.inf),
        ([1.0, np.nan], [1.0, np.nan], 0),
        ([1.0, np.inf], [1.0, -np.inf], np.inf),
        ([1.0], [1.0, 1.0], np.inf),
        ([1.0], [0.0], np.inf),
        ([*[1] * 9999, 2], [1] * 10000, 1),
        ([*[1.0] * 9999, 2.0], [1.0] * 10000, 1),
        ([2.0, -1e9, -1e9, -1e9], [1.0, -1e9, -1e9, -1e9], 1),
        ([2.0, -10001.0, -10002.0], [1.0, -10001.0, -10002.0], 1),
        ([True, False], [True, True], 1),
        ([1j, 1], [2j, 1], 0.5),
        (["a"], ["a"], 0),
    ],
)
def test_output_error_is_maximum_over_elements(actual, expected, error):
    effects = (Effect([np.array(x)], []) for x in (actual, expected))
    assert compare_effects(*effects, [], 1e-3).output_error == error


@pytest.mark.parametrize("name", ["plain", "xla+frozen", "plain+onednn=on", "xla+threads=1"])
def test_variant_name_round_trips(name):
    assert str(Variant.from_name(name)) == name
