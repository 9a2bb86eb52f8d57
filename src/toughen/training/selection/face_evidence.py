"""Whether the classes of a data set are people, and which classes have no face."""

import functools
import itertools
import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy.spatial.distance import cdist

from toughen.core.downloads import ModelUnavailableError
from toughen.core.errors import UnreadableImageError
from toughen.core.threads import map_in_threads
from toughen.datasets.index import DatasetIndex
from toughen.faces.alignment import compute_face_frame
from toughen.faces.detector import FULL_RANGE_DETECTOR, SHORT_RANGE_DETECTOR, detect_boxes, has_face_candidate
from toughen.faces.litert_models import are_face_models_cached
from toughen.faces.search import FACE_SEARCH_SIZE, DetectedFace, find_face
from toughen.imaging.crop import Frame
from toughen.imaging.decode import open_image
from toughen.models.backbones.dlib_resnet import FACE_INPUT_SIZE
from toughen.models.registry import get_backbone_spec
from toughen.training.selection.face_embedding import FaceEmbedder, crop_aligned_face, list_faces
from toughen.training.selection.image_properties import ImageProperties
from toughen.training.selection.sampling import (
    group_paths_by_class,
    list_candidate_images,
    sample_classes,
    sample_paths,
)
from toughen.training.tasks.task import TaskRequest

SCREENED_IMAGE_COUNT, SAMPLED_IMAGE_COUNT = 16, 48
IMAGES_PER_CLASS_LIMITS = (3, 5)
# An image with a shorter side than this, in pixels, contains no recognizable face.
MIN_IMAGE_SIZE = 48
# The fraction of the screened images that must pass the face detector or, before its download, a coarse one.
MIN_DETECTED_FRACTION, MIN_CANDIDATE_FRACTION = 0.2, 0.3
# A class requires a face if half of its sampled images have a certain one, or all but one or this fraction has any.
MIN_FACE_FRACTION = 0.65
# The least fraction of the classes that are people, if several images of each show that, and if they do not.
MIN_VERIFIED_FRACTION, MIN_ASSUMED_FRACTION = 1 / 3, 1 / 2
# A printed image is a cover if its face is smaller than this fraction of its longer side: with any text, with a title.
MAX_COVER_FACE_SIZE, MAX_TITLED_COVER_FACE_SIZE = 0.33, 0.6
# Bounds on the embedding distance within a class, alone and as a fraction of the distance between classes.
MAX_GENUINE_DISTANCE, MAX_DISTANCE_RATIO, CERTAIN_GENUINE_DISTANCE = 0.65, 0.88, 0.55
# Two classes are one person below this distance. An occluder moves an embedding, so a bare and an occluded face have a
# higher bound, which strangers would meet by chance among more than MAX_ATTRIBUTE_CLASSES classes.
SAME_PERSON_DISTANCE, OCCLUDED_SAME_PERSON_DISTANCE, MAX_ATTRIBUTE_CLASSES = 0.45, 0.66, 6
# Regions of an aligned face as (rows, columns), and how far the others differ from the forehead if they are bare.
_FOREHEAD, _EYES, _MOUTH = np.s_[18:32, 55:95], np.s_[40:58, 35:115], np.s_[75:115, 45:105]
MIN_BARE_EYE_BRIGHTNESS, MAX_BARE_HUE_DISTANCE = 0.45, 0.2

PEOPLE_ASSUMPTION = (
    "Assumed: each class is a different person, which one image of a class cannot show. "
    "If the classes are something else, such as mask and no mask, give --task photos."
)
ATTRIBUTES_ASSUMPTION = (
    "Assumed: the classes are not people, since {cause}. If each class is one person, give --task people."
)


@dataclass(frozen=True)
class _FaceClass:
    """The sampled images of one class that have a face.

    Attributes:
        faces: The largest face of each image.
        embeddings: For each image, the embeddings (face count, 128) of all its faces.
    """

    faces: list[DetectedFace]
    embeddings: list[np.ndarray]

    def compute_genuine_distance(self) -> float:
        """Return the lower median, over pairs of images, of the distance between their most similar faces."""
        return statistics.median_low(cdist(*pair).min() for pair in itertools.combinations(self.embeddings, 2))

    def compute_distance(self, other: _FaceClass) -> float:
        """Return the median distance between the largest faces of this class and those of `other`."""
        return float(np.median(cdist(*([rows[0] for rows in each.embeddings] for each in (self, other)))))


class FaceEvidence:
    """The faces in a sample of the images, and the identities that their embeddings show.

    Args:
        request: The data set and the options.

    Attributes:
        assumption: What `matches_dataset` assumed, for the user, or "" if the evidence was clear.
    """

    def __init__(self, request: TaskRequest) -> None:
        self.request = request
        self.assumption = ""
        self._paths_by_class = group_paths_by_class(request.index.train)
        self._sampled_classes = sample_classes(self._paths_by_class)

    def matches_dataset(self) -> bool:
        """Return whether enough classes each show one person, and different classes show different people.

        Raises:
            ModelUnavailableError: If the images appear to show faces and the face models cannot be downloaded.
        """
        request, options = self.request, self.request.options
        if options.model:
            return get_backbone_spec(options.model).embeds_faces
        renders_objects = any(each.renderer and not each.renders_faces for each in request.augmentations)
        if request.index.meshes or renders_objects or options.crop == "none" or not request.freeze:
            return False
        try:
            return self._passes_screening() and self._are_classes_people()
        except ModelUnavailableError as error:
            raise ModelUnavailableError(f"{error} If the classes are not people, give --task photos.") from error

    @property
    def framing_faces(self) -> list[DetectedFace]:
        """The faces from which a fixed framing is estimated."""
        return [faces[0] for images in self._faces_by_class.values() for _, faces in images if faces]

    def _passes_screening(self) -> bool:
        """Test a few images for faces, so that other data sets cost little and download no face model."""
        paths = sample_paths(self._sampled_classes, SCREENED_IMAGE_COUNT)
        detect, min_fraction = _has_prominent_face, MIN_DETECTED_FRACTION
        if not are_face_models_cached():
            detect, min_fraction = has_face_candidate, MIN_CANDIDATE_FRACTION

        def screen_image(path: str) -> bool:
            image = open_image(path, FACE_SEARCH_SIZE)
            return min(image.size) >= MIN_IMAGE_SIZE and detect(image)

        results = map_in_threads(functools.partial(_search_file, screen_image), paths)
        hits = [result[1] for result in results if result]
        return sum(hits) >= max(1, min_fraction * len(hits))

    @functools.cached_property
    def _faces_by_class(self) -> dict[str, list[tuple[str, list[DetectedFace]]]]:
        """The path and the faces of each readable sampled image, by class."""
        image_count = int(np.clip(SAMPLED_IMAGE_COUNT // max(1, len(self._sampled_classes)), *IMAGES_PER_CLASS_LIMITS))

        def search_class(paths: list[str]) -> list[tuple[str, list[DetectedFace]]]:
            return [result for path in paths[:image_count] if (result := _search_file(list_faces, path))]

        results = map_in_threads(search_class, list(self._sampled_classes.values()))
        return {name: images for name, images in zip(self._sampled_classes, results, strict=True) if images}

    def _are_classes_people(self) -> bool:
        class_count = len(self._faces_by_class)
        portraits_by_class = [
            [faces for _, faces in images if faces]
            for images in self._faces_by_class.values()
            if _requires_face([faces[0] if faces else None for _, faces in images]) and not _is_cover_class(images)
        ]
        if len(portraits_by_class) < max(1, MIN_VERIFIED_FRACTION * class_count):
            return False
        embedder = FaceEmbedder()
        classes = [
            _FaceClass([faces[0] for faces in images], [embedder.embed_faces(faces) for faces in images])
            for images in portraits_by_class
        ]
        distances = np.full((len(classes), len(classes)), np.inf)
        for first, second in itertools.combinations(range(len(classes)), 2):
            distances[first, second] = distances[second, first] = classes[first].compute_distance(classes[second])
        if _count_duplicate_identities(classes, distances) > len(classes) / 2:
            self.assumption = ATTRIBUTES_ASSUMPTION.format(cause="different classes show the same person")
            return False

        genuine_distances = [each.compute_genuine_distance() for each in classes if len(each.faces) > 1]
        if 2 * len(genuine_distances) < len(classes) or len(genuine_distances) == 1 < len(classes):
            # One class with a second image is too little to decide on.
            is_match = len(classes) >= max(2, MIN_ASSUMED_FRACTION * class_count)
            self.assumption = PEOPLE_ASSUMPTION if is_match else ""
            return is_match
        impostor_distance = np.median(distances[np.triu_indices(len(classes), 1)]) if len(classes) > 1 else np.inf
        max_distance = min(MAX_GENUINE_DISTANCE, MAX_DISTANCE_RATIO * impostor_distance)
        # If half of the classes are one person beyond doubt, the others are misfiled images or a class of strangers.
        if statistics.median_high(genuine_distances) < max_distance or statistics.median_low(genuine_distances) < min(
            max_distance, CERTAIN_GENUINE_DISTANCE
        ):
            return True
        self.assumption = ATTRIBUTES_ASSUMPTION.format(cause="a class shows different people")
        return False


def find_faceless_classes(index: DatasetIndex, is_pre_cropped: bool) -> tuple[str, ...]:
    """Check every class for faces.

    Args:
        index: The files of the data set.
        is_pre_cropped: Whether the run has a framing, so that an image that is too dark for detection needs no face.

    Returns:
        The sorted names of the classes whose images often have no face, such as "nobody" or a pet.

    Raises:
        ModelUnavailableError: If the face models cannot be downloaded.
    """

    def is_faceless(paths: list[str]) -> bool:
        faces: list[DetectedFace | None] = []
        for path in paths[: IMAGES_PER_CLASS_LIMITS[1]]:
            if result := _search_file(lambda image_path: find_face(image_path, FACE_INPUT_SIZE), path):
                faces.append(result[1])
            if _count_certain_faces(faces) == len(faces) == 2:
                return False
        if is_pre_cropped and any(faces):
            return False
        return bool(faces) and not _requires_face(faces)

    paths_by_class = group_paths_by_class(index.train)
    results = map_in_threads(is_faceless, list(paths_by_class.values()))
    return tuple(sorted(itertools.compress(paths_by_class, list(results))))


def _search_file[T](search: Callable[[str], T], path: str) -> tuple[str, T] | None:
    """Return the path of an image and the result of `search` on it, or None if the file `path` is unreadable.

    A person may be out of view in part of a video, so other frames are tried until the result is truthy.
    """
    result = None
    for image_path in list_candidate_images(path):
        with suppress(UnreadableImageError):  # It is reported when the data set is read.
            result = image_path, search(image_path)
            if result[1]:
                break
    return result


def _has_prominent_face(image: Image.Image) -> bool:
    """Return whether `image` has a face. The full search is slow without one, so it runs only after a detection."""
    square = Frame.from_image(image)._replace(width=max(image.size), height=max(image.size))
    views = (
        (SHORT_RANGE_DETECTOR, square),
        (FULL_RANGE_DETECTOR, square),
        (SHORT_RANGE_DETECTOR, square.scale_size(1.7)),
    )
    is_detected = any(detect_boxes(image, detector, frame, min_logit=0) for detector, frame in views)
    return is_detected and find_face(image, FACE_INPUT_SIZE) is not None


def _count_certain_faces(faces: Sequence[DetectedFace | None]) -> int:
    return sum(face.is_certain for face in faces if face)


def _requires_face(faces: Sequence[DetectedFace | None]) -> bool:
    """Return whether a class shows people, given each image's largest face. An animal's face is rarely certain."""
    face_count = sum(face is not None for face in faces)
    min_face_count = max(1, min(MIN_FACE_FRACTION * len(faces), len(faces) - 1))
    return 2 * _count_certain_faces(faces) >= len(faces) or face_count >= min_face_count


def _is_cover_class(images: list[tuple[str, list[DetectedFace]]]) -> bool:
    """Return whether each image with a face is a printed design, such as a film cover, and not a portrait."""

    def is_cover(path: str, face: DetectedFace) -> bool:
        face_size = compute_face_frame(face.points).width / max(face.image.size)
        if face_size >= MAX_TITLED_COVER_FACE_SIZE:
            return False
        properties = ImageProperties(path)
        return properties.has_title or (face_size < MAX_COVER_FACE_SIZE and properties.has_text)

    return all(is_cover(path, faces[0]) for path, faces in images if faces)


def _count_duplicate_identities(classes: list[_FaceClass], distances: np.ndarray) -> int:
    """Return the number of classes whose person is also that of another class, given their `distances` (N, N)."""
    max_distances = np.full(distances.shape, SAME_PERSON_DISTANCE)
    if len(classes) <= MAX_ATTRIBUTE_CLASSES:
        is_occluded = np.array([2 * sum(map(_is_occluded, each.faces)) > len(each.faces) for each in classes])
        max_distances[is_occluded != is_occluded[:, None]] = OCCLUDED_SAME_PERSON_DISTANCE
    return int((distances < max_distances).any(axis=1).sum())


def _is_occluded(face: DetectedFace) -> bool:
    pixels = crop_aligned_face(face) + 10.0
    forehead, eyes, mouth = (np.median(pixels[region], axis=(0, 1)) for region in (_FOREHEAD, _EYES, _MOUTH))
    log_ratios = np.log(mouth / forehead)
    has_other_hue = np.linalg.norm(log_ratios - log_ratios.mean()) > MAX_BARE_HUE_DISTANCE
    has_dark_eyes = eyes.mean() < MIN_BARE_EYE_BRIGHTNESS * max(forehead.mean(), mouth.mean())
    return bool(has_dark_eyes or (has_other_hue and not face.is_certain))
