"""Code of the model study that runs inside the install under test."""
