import numpy as np
import tensorflow as tf


def build():
    generator = np.random.default_rng(0)
    weights = [tf.Variable(generator.normal(size=(32, 32)).astype("float32")) for _ in range(2)]

    def forward(x):
        return tf.matmul(tf.nn.relu(tf.matmul(x, weights[0])), weights[1])

    return forward, (generator.normal(size=(4, 32)).astype("float32"),)
