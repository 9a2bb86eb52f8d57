"""Augmentation configs, the pipeline that applies them, batch loaders and hard example mining."""
