"""Determine the device and kernel that TensorFlow selects for a matmul by default."""
