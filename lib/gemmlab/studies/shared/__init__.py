"""Code that several studies use. It is not a study, and imports none."""
