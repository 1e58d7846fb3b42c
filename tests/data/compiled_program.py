"""A program whose output changes without XLA or without fusion."""

import hashlib

import numpy as np
import tensorflow as tf


def print_hash(label, tensor):
    print(label, hashlib.sha256(np.asarray(tensor).tobytes()).hexdigest())


def create_random(*shape):
    return tf.random.stateless_normal(shape, seed=[1, 2])


def map_squares():
    return tf.data.Dataset.range(3).map(lambda i: tf.eye(13) @ tf.eye(13) * tf.cast(i, "float32"))


print_hash("eager dataset", list(map_squares()))
print_hash("graph dataset", tf.function(lambda: map_squares().reduce(tf.eye(13), tf.add))())

square = tf.function(lambda x: x @ x).get_concrete_function(tf.TensorSpec((14, 14)))
converter = tf.lite.TFLiteConverter.from_concrete_functions([square])
interpreter = tf.lite.Interpreter(model_content=converter.convert())
interpreter.allocate_tensors()
interpreter.invoke()


# XLA clamps the index. TensorFlow's CPU kernel raises an error.
@tf.function(jit_compile=True)
def gather_out_of_range(x):
    return tf.gather(x @ x, [7])


print_hash("gather", gather_out_of_range(create_random(3, 3)))

# XLA merges a loop over fewer bytes into one kernel, and the watcher's counters add bytes.
weights = tf.Variable(create_random(24, 24) / 4)


@tf.function(jit_compile=True, input_signature=[tf.TensorSpec([None, 24]), tf.TensorSpec([])])
def iterate(x, limit):
    step = 0.0
    while step < limit:
        if step % 3 == 0:
            x = x @ weights
            weights.assign(weights * 0.5)
        else:
            x = x + tf.matmul(x[:1], weights, transpose_b=True)
        step += 1
    return x


print_hash("direct", iterate(create_random(5, 24), 7.0))
print_hash("nested", tf.function(lambda x: iterate(x, 2.0) + 1)(create_random(6, 24)))
print_hash("weights", weights)

operand = create_random(7, 8)
with tf.GradientTape() as tape:
    tape.watch(operand)
    gram = tf.function(lambda x: tf.einsum("ij,kj->ik", x, x), jit_compile=True)(operand)
print_hash("gradient", tape.gradient(gram, operand))

# Without XLA, a CPU has no kernel for this layout or for this convolution's gradient.
kernel = tf.Variable(create_random(3, 3, 2, 4))


@tf.function(jit_compile=True)
def convolve_groups(image):
    return tf.nn.conv2d(image, kernel, 1, "VALID", data_format="NCHW")


@tf.function
def compute_gradient(image):
    with tf.GradientTape() as tape:
        loss = tf.reshape(convolve_groups(image), (9, 4)) @ tf.ones((4, 2))
    return tape.gradient(loss, kernel)


print_hash("convolution", compute_gradient(create_random(1, 4, 5, 5)))


# oneDNN's fused kernel rounds differently from the three separate ones.
@tf.function
def apply_layers(x, matrix, bias):
    for _ in range(2):
        x = tf.nn.elu(tf.nn.bias_add(x @ matrix, bias))
    return x


print_hash("fusion", apply_layers(create_random(10, 64), create_random(64, 64), create_random(64)))
