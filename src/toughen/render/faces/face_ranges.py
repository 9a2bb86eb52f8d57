"""The choice of scene ranges for a face."""

import functools
from dataclasses import replace

import torch

from toughen.faces.alignment import RECOGNITION_CROPS
from toughen.render.scene_ranges import SceneRanges, Span


def sample_face_ranges(crop: str, class_size: int, is_grayscale: bool) -> SceneRanges:
    """Choose the ranges of a face's next scene, with torch's random generator.

    Args:
        crop: The crop mode of the renders. One of `RECOGNITION_CROPS` selects ranges for a face recognition network.
        class_size: The number of images of the person.
        is_grayscale: Whether the source image is grayscale, so that its renders must be too.

    Returns:
        The ranges.
    """
    if crop in RECOGNITION_CROPS:
        candidates = _get_aligned_ranges(is_grayscale)
        return candidates[int(torch.randint(len(candidates), ()))]
    # The fewer images a person has, the more of the variation must come from renders.
    use_full_ranges = bool(torch.rand(()) < class_size**-0.5)
    return _get_unaligned_ranges(use_full_ranges, is_grayscale)


@functools.cache
def _get_unaligned_ranges(use_full_ranges: bool, is_grayscale: bool) -> SceneRanges:
    ranges = SceneRanges() if use_full_ranges else SceneRanges.mild()
    return replace(ranges, saturation=(0, 0)) if is_grayscale else ranges


@functools.cache
def _get_aligned_ranges(is_grayscale: bool) -> list[SceneRanges]:
    """Return equally likely ranges that train the head of a face recognition network to be invariant.

    Each has one dominant nuisance factor, as real images tend to.
    """
    baseline = replace(
        SceneRanges.mild(),
        # The framing of an aligned face varies only by the error of its landmarks.
        roll=(-4, 4),
        zoom=(0.94, 1.06),
        shift=(-0.025, 0.025),
        cuboid=0.0,
        glasses=0.1,
        sunglasses=0.0,
        mask=0.0,
        scarf=0.0,
        cap=0.0,
        hand=0.0,
        surroundings=Span(1, 1, 0.6),
        tint=Span(-0.3, 0.3, 0.7),
        resolution=Span(0.35, 0.9, 0.3),
    )
    if is_grayscale:
        baseline = replace(baseline, saturation=(0, 0))
    harsh_lighting = replace(
        baseline,
        yaw=Span(-15, 15, 0.4),
        pitch=Span(-10, 10, 0.4),
        lights=(1, 1),
        light_azimuth=(-120, 120),
        light_elevation=(-45, 85),
        shadows=1.0,
        ambient=(0.08, 0.35),
        gamma=(1, 2.1),
        auto_gain=(0.3, 1),
        glasses=0.0,
        noise=Span(0.003, 0.012, 0.3),
    )
    occluded_mouth = replace(baseline, mask=0.7, scarf=1.0, yaw=Span(-45, 45, 0.8), zoom=(0.92, 1.12))
    return [
        replace(baseline, hand=0.25, cap=0.1),
        replace(baseline, yaw=(-60, 60), pitch=(-30, 30)),
        harsh_lighting,
        occluded_mouth,
        occluded_mouth,
        replace(baseline, sunglasses=1.0),
    ]
