"""The tasks: what `train` does with ordinary photos, with people, and with templates of objects."""
