"""Precision study: numerical error, bitwise reproducibility, and the settings that achieve it."""
