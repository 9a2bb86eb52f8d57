"""Composition of cut-outs and meshes into scenes, with layouts, backgrounds, distractors and a hand."""
