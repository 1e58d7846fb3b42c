"""Profile a whole model and find the fastest variant in which to run it."""
