"""Cross-run comparison: result matching, and the findings derived from it."""
