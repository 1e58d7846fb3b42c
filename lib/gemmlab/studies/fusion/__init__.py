"""Fusion study: whether TensorFlow fuses a contraction, bias and activation, and the speedup."""
