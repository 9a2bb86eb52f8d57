"""Cut-outs: objects that are extracted from a template image with a plain or transparent background."""
