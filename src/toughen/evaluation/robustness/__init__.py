"""The robustness audit: accuracy under corruptions, attacks, frequency filters and rendered conditions.

The corruptions share no code with `toughen.augment`, so that a model is never tested on its training augmentations.
"""
