"""Parsers for the supported formats of `shapes_file`."""
