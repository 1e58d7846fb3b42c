"""Worker-side code of the large_tensors study, which runs in the install under test."""
