"""Keypoint matching with geometric verification, as a second opinion on images that a classifier is unsure of.

Lowe, "Distinctive Image Features from Scale-Invariant Keypoints", with the descriptors of Arandjelović and Zisserman,
"Three things everyone should know to improve object retrieval". OpenCV is imported on first use.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from PIL import Image

from toughen.core.threads import map_in_threads

# Images are matched at this side in pixels, to which all lengths below refer.
MATCH_SIZE = 224
# Any four matches fit a homography, and unrelated images reach about six inliers.
CHANCE_INLIER_COUNT = 8

_TEMPLATE_SIZE = 256
_TEMPLATE_KEYPOINT_COUNT, _IMAGE_KEYPOINT_COUNT = 400, 500
_CONTRAST_THRESHOLD = 0.02
_MAX_DISTANCE_RATIO = 0.85
_MAX_REPROJECTION_ERROR = 4.0
_RANSAC_ITERATIONS = 500
_COLOR_BLUR_SIGMA = 4.0
# Added to each channel before its logarithm is taken, so that noise in the shadows has no color.
_BLACK_OFFSET = 25.0
_COLOR_SAMPLE_COUNT = 192
# Colors are sampled at least this far inside the object, where the blur does not mix in its background.
_COLOR_MARGIN = 12
# The mean squared chroma below which an object counts as gray, so that its noise has no hue.
_GRAY_CHROMA = 0.01
# The color casts, in log units of each channel, that the light may add: from cool to warm.
_COLOR_CASTS = np.outer((-0.05, 0, 0.05, 0.1), (1, 0, -1))
_DESCRIPTOR_LENGTH = 128


class TemplateView(NamedTuple):
    """The N keypoints of a template at one aspect ratio, and a sample of its colors.

    Attributes:
        points: float32 (N, 2): x and y in pixels.
        descriptors: uint8 SIFT descriptors (N, 128).
        color_points: float32 (`_COLOR_SAMPLE_COUNT`, 2), spread over the object. Keypoints would miss the plain areas,
            whose color is what usually distinguishes two flavors of one design.
        colors: float32 (`_COLOR_SAMPLE_COUNT`, 3): the logarithm of each channel there, minus the mean of the three.
    """

    points: np.ndarray
    descriptors: np.ndarray
    color_points: np.ndarray
    colors: np.ndarray


class Match(NamedTuple):
    """The agreement between an image and a template.

    Attributes:
        inlier_count: The number of distinct image points whose matches agree with one homography.
        color_error: The cosine distance, from 0 to 2, between the chroma of the template and of the aligned image.
    """

    inlier_count: int = 0
    color_error: float = 0.0


@dataclass(frozen=True)
class VerificationRule:
    """How matches change a prediction. Logits are those before the temperature. A run stores these fields.

    Attributes:
        logit_weight: A class's logit rises by this multiple of its match strength, which is
            log(inlier count / `CHANCE_INLIER_COUNT`) and at least 0.
        score_weight: The unknown score falls by this multiple of the predicted class's match strength.
        color_weight: The unknown score rises by this multiple of the color error above `color_tolerance`.
        color_tolerance: The color error that light and camera typically cause.
        confident_margin: An image is not matched if its top logit leads by this much, and its score is at most
            `confident_score`.
        confident_score: The unknown score up to which an image is known without matching.
        max_logit_gap: Only classes whose logit is within this distance of the top logit are matched.
        max_candidate_count: The maximum number of classes that are matched.
    """

    logit_weight: float = 0.5
    score_weight: float = 0.2
    color_weight: float = 1.5
    color_tolerance: float = 0.1
    confident_margin: float = 0.3
    confident_score: float = 0.0
    max_logit_gap: float = 0.6
    max_candidate_count: int = 32


class KeypointVerifier:
    """Adjusts logits and unknown scores by matching images with the templates of their most probable classes.

    Args:
        views: The keypoints of each view of each template.
        view_labels: The class index of each view.
        rule: The weights of the matches.
    """

    def __init__(self, views: Sequence[TemplateView], view_labels: np.ndarray, rule: VerificationRule) -> None:
        self.views = views
        self.view_labels = view_labels
        self.rule = rule

    @classmethod
    def from_templates(
        cls, templates: Sequence[Image.Image], labels: Sequence[int], rule: VerificationRule
    ) -> KeypointVerifier | None:
        """Detect the keypoints of templates.

        Args:
            templates: RGBA images, each cropped to its object.
            labels: The class index of each.
            rule: The weights of the matches.

        Returns:
            The verifier, or None if no template has enough keypoints to be matched.
        """
        views, view_labels = [], []
        for label, template_views in zip(labels, map_in_threads(_detect_template_views, templates), strict=True):
            usable_views = [view for view in template_views if len(view.points) > CHANCE_INLIER_COUNT]
            views += usable_views
            view_labels += [label] * len(usable_views)
        return cls(views, np.array(view_labels), rule) if views else None

    @classmethod
    def from_bytes(cls, content: bytes) -> KeypointVerifier:
        """Restore a verifier.

        Args:
            content: The output of `to_bytes`.

        Returns:
            The verifier.

        Raises:
            ValueError: If `content` is damaged.
        """
        try:
            arrays = safetensors.numpy.load(content)
            view_starts = arrays["view_lengths"].cumsum()[:-1]
            points, descriptors = (np.split(arrays[name], view_starts) for name in ("points", "descriptors"))
            color_points, colors = (np.split(arrays[name], len(points)) for name in ("color_points", "colors"))
            views = list(map(TemplateView, points, descriptors, color_points, colors, strict=True))
            rule = VerificationRule(**{name: arrays[name].item() for name in asdict(VerificationRule())})
            return cls(views, arrays["view_labels"], rule)
        except (safetensors.SafetensorError, KeyError) as error:
            raise ValueError(f"invalid keypoints: {error}") from error

    def to_bytes(self) -> bytes:
        """Return the verifier in the safetensors format. It holds no image."""
        columns = map(np.concatenate, zip(*self.views, strict=True))
        arrays = dict(zip(TemplateView._fields, columns, strict=True))
        arrays |= {"view_lengths": np.array([len(view.points) for view in self.views]), "view_labels": self.view_labels}
        return safetensors.numpy.save(arrays | {name: np.array([value]) for name, value in asdict(self.rule).items()})

    def verify(
        self, pixels: np.ndarray, logits: np.ndarray, scores: np.ndarray, temperature: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Match the images whose class or unknown score is in doubt.

        Args:
            pixels: The classifier's input, uint8 RGB (B, size, size, 3).
            logits: Its output (B, class count), already divided by `temperature`.
            scores: Its unknown scores (B,).
            temperature: Its temperature.

        Returns:
            New arrays with the adjusted `logits` and `scores`.
        """
        rule, logits, scores = self.rule, logits.copy(), scores.copy()
        gaps = (logits.max(axis=1, keepdims=True) - logits) * temperature
        is_confident = ((gaps < rule.confident_margin).sum(axis=1) == 1) & (scores <= rule.confident_score)

        def verify_row(row: int) -> None:
            labels = np.argsort(gaps[row], kind="stable")[: rule.max_candidate_count]
            labels = labels[gaps[row, labels] <= rule.max_logit_gap]
            inlier_counts, color_errors = np.array(self.match_classes(pixels[row], labels)).T
            strengths = np.log(np.maximum(inlier_counts / CHANCE_INLIER_COUNT, 1))
            logits[row, labels] += rule.logit_weight * strengths / temperature
            best = logits[row, labels].argmax()
            color_excess = max(color_errors[best] - rule.color_tolerance, 0)
            scores[row] += rule.color_weight * color_excess - rule.score_weight * strengths[best]

        list(map_in_threads(verify_row, np.flatnonzero(~is_confident & np.isfinite(gaps).all(axis=1)).tolist()))
        return logits, scores

    def match_classes(self, pixels: np.ndarray, labels: np.ndarray) -> list[Match]:
        """Return the best match of each class in `labels` with `pixels`, a uint8 RGB array (height, width, 3)."""
        image = np.asarray(Image.fromarray(pixels).resize((MATCH_SIZE, MATCH_SIZE), Image.Resampling.BILINEAR))
        points, descriptors = _detect_keypoints(image, _IMAGE_KEYPOINT_COUNT)
        if len(points) <= CHANCE_INLIER_COUNT:
            return [Match()] * len(labels)
        descriptors, color_map = _to_root_sift(descriptors), _compute_color_map(image)

        def match_class(label: int) -> Match:
            views = (self.views[index] for index in np.flatnonzero(self.view_labels == label).tolist())
            return max((_match_view(view, points, descriptors, color_map) for view in views), default=Match())

        return list(map(match_class, labels.tolist()))


def _detect_template_views(template: Image.Image) -> list[TemplateView]:
    """Return the keypoints at the template's aspect ratio, and stretched to a square as a tight crop of it will be."""
    image = Image.alpha_composite(Image.new("RGBA", template.size, "white"), template).convert("RGB")
    scale = _TEMPLATE_SIZE / max(image.size)
    views = []
    for size in ((max(1, round(image.width * scale)), max(1, round(image.height * scale))), (MATCH_SIZE, MATCH_SIZE)):
        pixels = np.asarray(image.resize(size, Image.Resampling.LANCZOS))
        color_points = _sample_interior(np.asarray(template.getchannel("A").resize(size)))
        columns, rows = color_points.astype(int).T
        colors = _compute_color_map(pixels)[rows, columns]
        views.append(TemplateView(*_detect_keypoints(pixels, _TEMPLATE_KEYPOINT_COUNT), color_points, colors))
    return views


def _sample_interior(alpha: np.ndarray) -> np.ndarray:
    """Return points (`_COLOR_SAMPLE_COUNT`, 2) of the opaque part of `alpha`, away from its outline if it is thick."""
    import cv2

    is_opaque = np.pad(alpha >= alpha.max() / 2, 1)
    distances = cv2.distanceTransform(is_opaque.astype(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]
    points = np.argwhere(distances >= min(_COLOR_MARGIN, distances.max() / 2))[:, ::-1]
    return np.random.default_rng(0).choice(points, _COLOR_SAMPLE_COUNT).astype(np.float32)


def _compute_color_map(pixels: np.ndarray) -> np.ndarray:
    import cv2

    log_channels = np.log(cv2.GaussianBlur(pixels, (0, 0), _COLOR_BLUR_SIGMA).astype(np.float32) + _BLACK_OFFSET)
    return log_channels - log_channels.mean(axis=2, keepdims=True)


def _detect_keypoints(pixels: np.ndarray, max_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the points and descriptors of up to `max_count` keypoints, as in `TemplateView`."""
    import cv2

    detector = cv2.SIFT.create(max_count, contrastThreshold=_CONTRAST_THRESHOLD)
    keypoints, descriptors = detector.detectAndCompute(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), None)
    points = np.array([keypoint.pt for keypoint in keypoints], np.float32).reshape(-1, 2)
    # OpenCV's descriptors are whole numbers from 0 to 255.
    descriptors = descriptors.astype(np.uint8) if keypoints else np.zeros((0, _DESCRIPTOR_LENGTH), np.uint8)
    return points, descriptors


def _to_root_sift(descriptors: np.ndarray) -> np.ndarray:
    values = descriptors.astype(np.float32)
    return np.sqrt(values / np.maximum(values.sum(axis=1, keepdims=True), 1))


def _match_view(view: TemplateView, points: np.ndarray, descriptors: np.ndarray, color_map: np.ndarray) -> Match:
    """Match `view` with an image that has keypoints at `points`, with RootSIFT `descriptors`."""
    import cv2

    image_indices, view_indices = _find_mutual_matches(descriptors @ _to_root_sift(view.descriptors).T)
    if len(image_indices) <= CHANCE_INLIER_COUNT:
        return Match()
    homography, inlier_mask = cv2.findHomography(
        view.points[view_indices],
        points[image_indices],
        cv2.USAC_FAST,
        _MAX_REPROJECTION_ERROR,
        maxIters=_RANSAC_ITERATIONS,
    )
    # A mirror image is another object.
    if homography is None or np.linalg.det(homography[:2, :2]) <= 0:
        return Match()
    # SIFT repeats a point for each of its dominant orientations.
    inlier_count = len(np.unique(points[image_indices[inlier_mask[:, 0] > 0]].round(), axis=0))
    projected = cv2.perspectiveTransform(view.color_points[None], homography)[0]
    is_visible = ((projected >= 0) & (projected < MATCH_SIZE)).all(axis=1)
    if inlier_count <= CHANCE_INLIER_COUNT or not is_visible.any():
        return Match()
    columns, rows = projected[is_visible].astype(int).T
    return Match(inlier_count, _compute_color_error(color_map[rows, columns], view.colors[is_visible]))


def _compute_color_error(image_colors: np.ndarray, template_colors: np.ndarray) -> float:
    """Return the least cosine distance of two chroma samples (N, 3) under `_COLOR_CASTS`. It ignores saturation."""

    def compute_product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return (first * second).sum(axis=-1).mean(axis=-1) + _GRAY_CHROMA

    corrected = image_colors - _COLOR_CASTS[:, None]
    norms = np.sqrt(compute_product(corrected, corrected) * compute_product(template_colors, template_colors))
    return float(1 - (compute_product(corrected, template_colors) / norms).max())


def _find_mutual_matches(similarities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of the mutual nearest neighbors that pass the ratio test. Modifies `similarities`."""
    rows, columns = np.arange(len(similarities)), similarities.argmax(axis=1)
    best = similarities[rows, columns]
    is_mutual = best >= similarities.max(axis=0)[columns]
    similarities[rows, columns] = -1
    # The squared distance between unit vectors is proportional to 1 − their similarity.
    is_match = is_mutual & (1 - best < _MAX_DISTANCE_RATIO**2 * (1 - similarities.max(axis=1)))
    return rows[is_match], columns[is_match]
