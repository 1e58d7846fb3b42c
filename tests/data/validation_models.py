"""Sources for the model study. Each `build_*` returns `(function, example_arguments)`."""

import itertools
import os

import numpy as np
import tensorflow as tf
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

draw_normal = tf.random.stateless_normal


def create_layers():
    weights = [tf.Variable(draw_normal([16, 16], [1, index]) / 4) for index in range(12)]

    def apply_layers(hidden):
        for weight in weights:
            hidden = hidden + tf.tanh(hidden @ weight) * tf.sigmoid(hidden)
        return hidden

    return apply_layers


def build_last_token():
    """Returns the score of the last token that is not padding (id 0)."""
    table, apply_layers = tf.Variable(draw_normal([100, 16], [0, 0])), create_layers()

    def get_score(ids):
        return tf.boolean_mask(tf.reduce_sum(apply_layers(tf.gather(table, ids)), -1), ids > 0)[-1]

    return get_score, (tf.TensorSpec([6], tf.int32),)


def build_masked_logits():
    """Adds seeded noise to the logits, and masks one class with -1e9."""
    apply_layers = create_layers()

    def get_logits(hidden, seed):
        return tf.where(tf.range(16) < 15, apply_layers(hidden) + draw_normal([4, 16], seed), -1e9)

    return get_logits, (draw_normal([4, 16], [5, 5]), tf.constant([1, 2]))


def build_with_assertions():
    table, apply_layers = tf.Variable(draw_normal([100, 16], [0, 0])), create_layers()

    def embed_ids(ids, scale):
        tf.debugging.assert_positive(scale)
        return tf.debugging.check_numerics(
            apply_layers(tf.gather(table, ids) * scale), "activations"
        )

    return embed_ids, (tf.constant([1, 2, 3, 4]), tf.constant(1.0))


def get_onednn_sign():
    """Simulates wrong oneDNN kernels: the sign flips when oneDNN is switched from its default."""
    return -1.0 if "TF_ENABLE_ONEDNN_OPTS" in os.environ else 1.0


def build_integer_labels():
    sign, weight = get_onednn_sign(), tf.Variable(draw_normal([16, 16], [0, 0]))
    return lambda x: tf.argmax(sign * (x @ weight), -1), (draw_normal([8, 16], [1, 1]),)


def build_unseeded():
    weight = tf.Variable(np.random.default_rng().normal(size=(16, 16)), dtype=tf.float32)
    sign = get_onednn_sign()
    return lambda x: sign * (x @ weight), (draw_normal([8, 16], [1, 1]),)


def build_constant_output():
    apply_layers = create_layers()
    return lambda x: tf.nn.relu(-tf.abs(apply_layers(x))), (draw_normal([4, 16], [1, 1]),)


def build_chaotic():
    def iterate_logistic_map(x):
        for _ in range(60):
            x = 3.9 * x - 3.9 * x * x
        return x

    return iterate_logistic_map, (tf.TensorSpec([256]),)


def build_checked_step():
    table = tf.Variable(draw_normal([10, 4], [0, 0]))

    def train_step(ids, labels):
        with tf.GradientTape() as tape:
            logits = tf.gather(table, ids)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        table.assign_sub(0.1 * tf.convert_to_tensor(tape.gradient(loss, table)))
        return loss

    return train_step, (tf.constant([1, 2, 9]), tf.constant([0, 3, 1]))


def build_assertion_after_update():
    total = tf.Variable(0.0)

    def accumulate(x):
        total.assign_add(tf.reduce_sum(x))
        tf.debugging.assert_less(total, 1e7)
        return x * total

    return accumulate, (tf.constant([1.0, 2.0]),)


def build_embedding():
    table = tf.Variable(draw_normal([10, 4], [0, 0]))
    return lambda ids: tf.tanh(tf.gather(table, ids)), (tf.constant([1, 2, 3]),)


def build_gather_in_loop():
    table = tf.Variable(draw_normal([10, 4], [0, 0]))
    return (
        lambda ids: tf.map_fn(lambda index: tf.gather(table, index), ids, tf.float32),
        (tf.constant([1, 2, 3]),),
    )


def build_integer_division():
    scale = tf.Variable(2.0)
    return lambda x, y: tf.cast(x // y, tf.float32) * scale, (tf.constant([7]), tf.constant([2]))


def build_checked_text():
    def format_numbers(x):
        return tf.strings.as_string(tf.debugging.check_numerics(x, "x"))

    return format_numbers, (tf.constant([1.0, 2.0]),)


def build_unique_ids():
    return lambda ids: tf.reduce_sum(tf.unique(ids)[0]), (tf.constant([1, 2, 3]),)


def build_prefix_mean():
    return lambda x, length: tf.reduce_mean(x[:length]), (tf.range(8.0), tf.constant(8))


def build_rare_draw():
    def add_noise(x):
        return tf.cond(x[0] == 7.5, lambda: x + draw_normal([2], [1, 2]), lambda: x)

    return add_noise, (tf.constant([1.0, 2.0]),)


def is_compiling():
    """Lets a model simulate a defect of XLA."""
    return GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


def build_ignored_mask():
    def sum_masked(x, mask):
        return tf.reduce_sum(x if is_compiling() else x * tf.cast(mask, x.dtype), -1)

    return sum_masked, (tf.TensorSpec([4, 8]), tf.TensorSpec([4, 8], tf.bool))


def build_swapped_inputs():
    return lambda a, b: b - a if is_compiling() else a - b, (tf.TensorSpec([8], tf.int32),) * 2


def build_one_wrong_flag():
    def get_flags(x):
        return tf.concat([x > 0, [is_compiling()]], 0)

    return get_flags, (draw_normal([5000], [1, 1]),)


def build_lost_momentum():
    weight, velocity = tf.Variable(tf.ones(4)), tf.Variable(tf.zeros(4))

    def train_step(x):
        weight.assign_sub(velocity.assign(x if is_compiling() else 0.9 * velocity + x))
        return x

    return train_step, (draw_normal([4], [1, 1]),)


def build_text_model():
    """Has string, ragged and sparse arguments, and string and bool outputs."""
    scale = tf.Variable(2.0)

    def describe(words, ragged, sparse):
        total = tf.reduce_sum(ragged, 1) + tf.sparse.reduce_sum(sparse, 1)
        return tf.strings.upper(words), total * scale > 9, total

    ragged, sparse = tf.ragged.constant([[1.0], [2.0, 3.0]]), tf.sparse.from_dense(tf.eye(2))
    return describe, (tf.constant(["one", "two"]), ragged, sparse)


def create_faulty_factor():
    """Return a function that gives 1, but 2 in every seventh call after the validation's calls."""
    counter = itertools.count()

    def get_factor():
        index = next(counter)
        return 2.0 if index > 70 and index % 7 == 0 else 1.0

    return lambda: tf.reshape(tf.py_function(get_factor, [], tf.float32), [])


def build_intermittent_fault():
    get_factor = create_faulty_factor()
    return lambda x: x * get_factor(), (tf.constant([1.0, 2.0]),)


def build_intermittent_update_fault():
    get_factor, total = create_faulty_factor(), tf.Variable([0.0, 0.0])

    def accumulate(x):
        total.assign_add(x * get_factor())

    return accumulate, (tf.constant([1.0, 2.0]),)


def build_zero_weight_noise():
    """The noise has no effect until training changes its scale."""
    scale = tf.Variable(0.0)
    return lambda x, seed: x + scale * draw_normal([2], seed), (tf.ones(2), tf.constant([1, 2]))


def build_rare_threshold():
    def drop_rarely(x, seed):
        return tf.where(draw_normal([], seed) > 2.5, 0.0, x)

    return drop_rarely, (tf.ones(2), tf.constant([1, 2]))
