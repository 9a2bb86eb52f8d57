"""Backbones, heads, the classifier that combines them, and its serialization."""
