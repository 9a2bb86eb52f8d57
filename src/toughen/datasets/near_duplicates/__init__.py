"""Near-duplicate detection. `grouping` is the entry point."""
