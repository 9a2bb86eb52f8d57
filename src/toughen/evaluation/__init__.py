"""Evaluation of any model that maps images to logits."""
