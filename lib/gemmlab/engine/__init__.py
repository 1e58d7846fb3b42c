"""The measurement engine: worker processes, scheduling and interleaved sampling."""
