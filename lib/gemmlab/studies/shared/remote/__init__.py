"""Code that several studies run inside the install under test."""
