"""Batch augmentations: pure functions, and the modules that draw their random parameters."""
