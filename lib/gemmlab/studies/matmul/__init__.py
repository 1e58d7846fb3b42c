"""Measure matmul throughput by dtype, size, device, library and setting."""
