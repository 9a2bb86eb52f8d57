"""What depends on all files of a data set: which are templates, and which changes would make one class another."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from toughen.core.errors import UnreadableImageError
from toughen.core.progress import track_progress
from toughen.core.threads import map_in_threads
from toughen.datasets.scanning import Sample
from toughen.preprocessing import PreparedImage
from toughen.render.composition.scene_object import require_uncropped
from toughen.render.cutouts.cutout import MIN_TEMPLATE_SIZE, Cutout, SceneConstraints
from toughen.render.cutouts.cutting import cut_template
from toughen.render.cutouts.template import (
    DETECTION_SIZE,
    FOREGROUND_THRESHOLD,
    classify_appearance,
    fit_background,
    read_template,
)
from toughen.runtime.image_tensors import Preprocessing

# Only the files of a class that have its lowest rank are templates.
RANK_BY_APPEARANCE = {"transparent": 0, "plain": 0, "tight": 1, "full-bleed": 2}
CAMERA_ASPECT_RATIOS = np.array((1, 4 / 3, 3 / 2, 16 / 9))
# The size of the polar grid on which templates are compared.
RING_COUNT, ANGLE_COUNT = 12, 24
# Scenes roll an upright object by about this many steps of that grid anyway.
UPRIGHT_STEP_COUNT = 2
# A turn makes another class if it leaves less than this fraction of the distance to that class.
MAX_TURNED_DISTANCE_RATIO = 0.45
# If a turn confuses more than this fraction of the classes, orientation has a meaning in all of them.
MAX_CONFUSED_FRACTION = 0.04
# Two classes differ only in color if their edges correlate more than this.
MIN_RECOLORED_CORRELATION = 0.85
EDGE_MAP_SIZE = 32
# The comparison takes quadratic time. With more classes, every object stays upright and in its own colors.
MAX_COMPARED_CLASS_COUNT = 2000
# The classes are logos if this fraction of a sample of this many consists of loose strokes.
MIN_MARK_FRACTION = 0.2
SAMPLED_CLASS_COUNT = 24


class _FileSummary(NamedTuple):
    """The rank of a file's appearance, and a key that is lower for artwork than for a photo of it."""

    rank: int
    photo_key: tuple[bool, float]


class TemplateSet:
    """A `SubjectFitter` that cuts out the templates of each class, and leaves its real images alone.

    A class's templates are its images on a plain or transparent background, or else its tight product shots. A class
    with neither has one template, the full-bleed image that looks least like a photo, so every class can be rendered.

    Args:
        samples: All training images.
    """

    def __init__(self, samples: Sequence[Sample]) -> None:
        summaries = map_in_threads(_summarize_file, [sample.path for sample in samples])
        files_by_class = defaultdict(list)
        for sample, summary in zip(samples, track_progress(summaries, "Finding templates", len(samples)), strict=True):
            if summary:
                files_by_class[sample.class_name].append((summary, sample.path))
        paths_by_label = [_select_templates(files) for _, files in sorted(files_by_class.items())]
        constraints = _compute_constraints([paths[0] for paths in paths_by_label])
        self._constraints_by_path = {
            path: class_constraints
            for paths, class_constraints in zip(paths_by_label, constraints, strict=True)
            for path in paths
        }

    def __call__(self, path: str, preprocessing: Preprocessing, prepared: PreparedImage | None = None) -> Cutout | None:
        """Return the cut-out of `path`, or None if it is a real image. The arguments are those of `Cutout.fit_file`."""
        require_uncropped(preprocessing)
        cutout = Cutout.fit_file(path, preprocessing) if path in self._constraints_by_path else None
        return cutout and Cutout(cutout.image, cutout.shape, cutout.alternative, self._constraints_by_path[path])


def _summarize_file(path: str) -> _FileSummary | None:
    try:
        template = read_template(path, DETECTION_SIZE)
    except UnreadableImageError:  # It is reported when the data set is read.
        return None
    appearance = classify_appearance(template)
    if appearance == "blank":
        return None
    height, width, _ = template.colors.shape
    has_camera_aspect = np.abs(max(height, width) / CAMERA_ASPECT_RATIOS - min(height, width)).min() <= 0.6
    # Artwork uses the whole range of its channels, and has no darker surroundings.
    brightness = np.percentile(template.colors.max(axis=2), (50, 90)).sum()
    return _FileSummary(RANK_BY_APPEARANCE[appearance], (bool(has_camera_aspect), -float(brightness)))


def _select_templates(files: list[tuple[_FileSummary, str]]) -> list[str]:
    best_summary, best_path = min(files, key=lambda file: file[0])
    if best_summary.rank == RANK_BY_APPEARANCE["full-bleed"]:
        return [best_path]
    return [path for summary, path in files if summary.rank == best_summary.rank]


def _compute_constraints(paths: list[str]) -> list[SceneConstraints]:
    """Return the constraints of each class, given one template of each."""
    if not paths:
        return []
    sampled_paths = [
        paths[index] for index in np.unique(np.linspace(0, len(paths) - 1, SAMPLED_CLASS_COUNT, dtype=int))
    ]
    is_logo = True if np.mean(list(map_in_threads(_is_mark, sampled_paths))) >= MIN_MARK_FRACTION else None
    if len(paths) > MAX_COMPARED_CLASS_COUNT:
        return [SceneConstraints(is_logo=is_logo)] * len(paths)
    polar_grids, edge_maps = map(np.stack, zip(*map_in_threads(_describe_template, paths), strict=True))
    is_turned_class = _find_turned_classes(polar_grids)
    can_turn = ~is_turned_class & (is_turned_class.mean() <= MAX_CONFUSED_FRACTION)
    can_recolor = ~_find_recolored_classes(edge_maps)
    return [SceneConstraints(*flags, is_logo) for flags in zip(can_turn.tolist(), can_recolor.tolist(), strict=True)]


def _is_mark(path: str) -> bool:
    return any(Cutout(*cut).is_mark for cut in cut_template(path, MIN_TEMPLATE_SIZE)[:1])


def _describe_template(path: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the colors on rings around the object's centroid (rings, angles, 3), and the edges in its bounding box."""
    colors, alpha = read_template(path, DETECTION_SIZE)
    if alpha is None:
        background = fit_background(colors)
        mask = np.ones(colors.shape[:2], bool)
        if background is not None:
            mask = ndimage.binary_fill_holes(np.abs(colors - background).max(axis=2) > FOREGROUND_THRESHOLD)
        alpha = mask if mask.any() else ~mask
    # Gray replaces the background, so that both white and black objects have an outline.
    layers = np.pad((colors - 128) * alpha[..., None], ((4, 4), (4, 4), (0, 0)))
    edges = ndimage.morphological_gradient(layers, (3, 3, 1)).max(axis=2)
    points = np.argwhere(alpha >= alpha.max() / 2) + 4
    (top, left), (bottom, right) = points.min(axis=0) - 1, points.max(axis=0) + 2
    edge_map = Image.fromarray(edges[top:bottom, left:right].astype(np.float32)).resize((EDGE_MAP_SIZE,) * 2)
    center = points.mean(axis=0)
    radius = max(1.0, np.linalg.norm(points - center, axis=1).max())
    layers = ndimage.gaussian_filter(layers, (radius / 14, radius / 14, 0))
    radii = radius * (np.arange(RING_COUNT)[:, None] + 0.5) / RING_COUNT
    angles = np.linspace(0, 2 * np.pi, ANGLE_COUNT, endpoint=False)
    coordinates = center[0] + radii * np.sin(angles), center[1] + radii * np.cos(angles)
    grid = [ndimage.map_coordinates(layer, coordinates, order=1) for layer in layers.transpose(2, 0, 1)]
    return np.dstack(grid).astype(np.float32), np.asarray(edge_map)


def _find_turned_classes(grids: np.ndarray) -> np.ndarray:
    """Return for each of `grids` (N, rings, angles, 3) whether a turn makes it look like another one."""
    upright = grids.reshape(len(grids), -1)
    squared_norms = np.square(upright).sum(axis=1)
    upright_distances = np.full((len(grids), len(grids)), np.inf)
    turned_distances = upright_distances.copy()
    for step in range(-ANGLE_COUNT // 2, ANGLE_COUNT // 2):
        products = np.roll(grids, step, axis=2).reshape(len(grids), -1) @ upright.T
        distances = np.sqrt(np.maximum(squared_norms[:, None] + squared_norms - 2 * products, 0))
        minima = upright_distances if abs(step) < UPRIGHT_STEP_COUNT else turned_distances
        np.minimum(minima, distances, out=minima)
    np.fill_diagonal(turned_distances, np.inf)
    return (turned_distances < MAX_TURNED_DISTANCE_RATIO * upright_distances).any(axis=1)


def _find_recolored_classes(edge_maps: np.ndarray) -> np.ndarray:
    """Return for each of `edge_maps` (N, size, size) whether another one has the same edges."""
    edges = edge_maps.reshape(len(edge_maps), -1)
    edges = edges - edges.mean(axis=1, keepdims=True)
    edges /= np.maximum(np.linalg.norm(edges, axis=1, keepdims=True), 1e-6)
    correlations = edges @ edges.T
    np.fill_diagonal(correlations, 0)
    return correlations.max(axis=1) > MIN_RECOLORED_CORRELATION
