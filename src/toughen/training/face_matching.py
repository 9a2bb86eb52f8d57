"""Selects, in each training image with several faces, the face of the person whom its class names."""

import itertools
from collections import defaultdict

import numpy as np
from scipy.spatial.distance import cdist

from toughen.core.errors import format_truncated_list
from toughen.core.progress import logger, track_progress
from toughen.core.threads import map_in_threads
from toughen.datasets.image_reader import DecodedImage, SubjectFitter
from toughen.datasets.image_set import ImageSet
from toughen.faces.search import DetectedFace, has_distant_face
from toughen.imaging.decode import open_image
from toughen.preprocessing import SEVERAL_FACES, PreparedImage
from toughen.training.selection.face_embedding import FaceEmbedder, list_faces

MAX_REFERENCE_IMAGES = 4
# A smaller face is used only if its embedding is within this distance of the class, and nearer than the largest's by
# the margin.
MAX_MATCH_DISTANCE, MIN_MATCH_MARGIN = 0.68, 0.05
# Runs store this text with their file warnings.
MATCHED_FACE = "a smaller face matches the class, so it was used instead of the largest"


def match_faces_to_classes(images: ImageSet, fit_subject: SubjectFitter | None) -> ImageSet:
    """Replace the largest face of an image with a smaller one that is more like the other images of its class.

    Args:
        images: The training images of people, cropped to their largest faces.
        fit_subject: The function that fitted the subjects of `images`, if they have any.

    Returns:
        The images, with the warning `MATCHED_FACE` for each one that changed.
    """
    group_paths = _find_group_paths(images)
    if not group_paths:
        return images
    indices_by_label = defaultdict(list)
    for index in np.argsort(images.entries["digest"], stable=True).tolist():
        if not images.entries["lacks_face"][index]:
            indices_by_label[images.entries["label"][index]].append(index)
    embedder, preprocessing, replacements = FaceEmbedder(), images.preprocessing, {}
    for indices in track_progress(indices_by_label.values(), "Matching faces", len(indices_by_label)):
        paths = [images.get_path(index) for index in indices]
        if len(paths) < 2 or group_paths.isdisjoint(paths):
            continue
        matcher = _ClassMatcher(paths, group_paths, embedder, preprocessing.levels)
        for index, path in zip(indices, paths, strict=True):
            if path in group_paths and (face := matcher.find_smaller_match(path)):
                prepared = PreparedImage(face.crop_image(preprocessing.size, preprocessing.crop), face, MATCHED_FACE)
                subject = fit_subject(path, preprocessing, prepared) if fit_subject else None
                replacements[index] = DecodedImage(prepared.pixels, subject, MATCHED_FACE)
    if replacements:
        logger.warning(f"{format_truncated_list(list(map(images.get_path, replacements)), 10)}: {MATCHED_FACE}.")
    return images.with_replacements(replacements)


def _find_group_paths(images: ImageSet) -> set[str]:
    """Return the paths of the images with several faces. Those of a class with one image may be missing."""
    group_paths = {warning.path for warning in images.file_warnings if warning.text == SEVERAL_FACES}
    if not images.preprocessing.quick_face_search:
        return group_paths
    labels, levels = images.entries["label"], images.preprocessing.levels
    is_candidate = (np.bincount(labels)[labels] > 1) & ~images.entries["lacks_face"]
    paths = [images.get_path(index) for index in np.flatnonzero(is_candidate).tolist()]
    results = map_in_threads(lambda path: has_distant_face(open_image(path, levels=levels) if levels else path), paths)
    return group_paths | set(itertools.compress(paths, results))


class _ClassMatcher:
    """Compares faces with the images of one class that have one face or, if it has none, with its `group_paths`."""

    def __init__(
        self, paths: list[str], group_paths: set[str], embedder: FaceEmbedder, levels: tuple[float, float] | None
    ) -> None:
        self._embedder, self._levels = embedder, levels
        reference_paths = [path for path in paths if path not in group_paths] or paths
        self._embeddings_by_path = {
            path: embedder.embed_faces(faces)
            for path in reference_paths[:MAX_REFERENCE_IMAGES]
            if (faces := list_faces(path, levels))
        }

    def find_smaller_match(self, path: str) -> DetectedFace | None:
        """Return the face in the image `path` that matches the class, or None if that is the largest or none does."""
        references = [embeddings for other, embeddings in self._embeddings_by_path.items() if other != path]
        faces = list_faces(path, self._levels)
        if len(faces) < 2 or not references:
            return None
        embeddings = self._embedder.embed_faces(faces)
        distances = np.median([cdist(embeddings, reference).min(axis=1) for reference in references], axis=0)
        is_better = distances.min() < min(MAX_MATCH_DISTANCE, distances[0] - MIN_MATCH_MARGIN)
        return faces[distances.argmin()] if is_better else None
