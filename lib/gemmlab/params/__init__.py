"""Parse and validate parameters from parameter files, `-p` options and Python calls."""
