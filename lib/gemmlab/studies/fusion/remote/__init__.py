"""Worker-side code of the fusion study, which runs in the install under test."""
