"""The peer of the detection benchmark: SIFT matches that vote on an object's position, verified by a homography.

Lowe, "Distinctive Image Features from Scale-Invariant Keypoints", section 7, with RootSIFT descriptors.
"""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from toughen.evaluation.detection import Detection
from toughen.imaging.decode import open_image
from toughen.inference.box_voting import find_distinct_boxes

TEMPLATE_SIZE, TEMPLATE_KEYPOINT_COUNT, PHOTO_KEYPOINT_COUNT = 384, 600, 6000
DISTANCE_RATIO, REPROJECTION_ERROR, MIN_INLIER_COUNT = 0.8, 6.0, 5
# Two matches vote for the same object if its centers are within this fraction of its size, at similar scales.
MAX_CENTER_DISTANCE, MAX_LOG_SCALE_DISTANCE = 0.25, 0.5


class Features(NamedTuple):
    """The `points` and `frames` (size and orientation) of keypoints as complex numbers, and their `descriptors`."""

    points: np.ndarray
    frames: np.ndarray
    descriptors: np.ndarray


class Template(NamedTuple):
    label: str
    features: Features
    corners: np.ndarray


def detect_features(image: Image.Image, max_count: int) -> Features:
    keypoints, descriptors = cv2.SIFT.create(max_count).detectAndCompute(np.asarray(image.convert("L")), None)
    descriptors = descriptors if keypoints else np.zeros((0, 128), np.float32)
    return Features(
        np.array([complex(*keypoint.pt) for keypoint in keypoints]),
        np.array([keypoint.size * np.exp(1j * np.radians(keypoint.angle)) for keypoint in keypoints]),
        np.sqrt(descriptors / descriptors.sum(axis=1, keepdims=True).clip(1)),
    )


def read_template(path: Path) -> Template:
    """Return the template of an image of one object on white, whose directory names its class."""
    image = open_image(path)
    scale = TEMPLATE_SIZE / max(image.size)
    image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
    left, top, right, bottom = image.point(lambda value: 255 * (value < 245)).getbbox()
    corners = np.array([(left, top), (right, top), (right, bottom), (left, bottom)], np.float32)
    return Template(path.parent.name, detect_features(image, TEMPLATE_KEYPOINT_COUNT), corners)


def find_instances(template: Template, photo: Features) -> list[tuple[int, np.ndarray]]:
    """Return the inlier count and the box of each copy of `template`."""
    if min(len(template.features.points), len(photo.points)) < MIN_INLIER_COUNT:
        return []
    # Each keypoint of the photo selects one of the template, so that copies do not defeat the ratio test.
    similarities = photo.descriptors @ template.features.descriptors.T
    rows, columns = np.arange(len(similarities)), similarities.argmax(axis=1)
    best = similarities[rows, columns]
    similarities[rows, columns] = -1
    is_match = 1 - best < DISTANCE_RATIO**2 * (1 - similarities.max(axis=1))
    sources, targets = template.features.points[columns[is_match]], photo.points[is_match]
    transforms = photo.frames[is_match] / template.features.frames[columns[is_match]]
    centers = targets + transforms * (complex(*template.corners.mean(axis=0)) - sources)
    is_neighbor = np.abs(centers[:, None] - centers) < MAX_CENTER_DISTANCE * TEMPLATE_SIZE * np.abs(transforms)[:, None]
    is_neighbor &= np.abs(np.log(transforms[:, None] / transforms)) < MAX_LOG_SCALE_DISTANCE
    instances = []
    while is_neighbor.sum(axis=1).max(initial=0) >= MIN_INLIER_COUNT:
        is_member = is_neighbor[is_neighbor.sum(axis=1).argmax()].copy()
        is_neighbor[is_member] = is_neighbor[:, is_member] = False
        point_pairs = [np.column_stack([points.real, points.imag])[is_member] for points in (sources, targets)]
        homography, inlier_mask = cv2.findHomography(*point_pairs, cv2.USAC_FAST, REPROJECTION_ERROR)
        if homography is None or inlier_mask.sum() < MIN_INLIER_COUNT:
            continue
        corners = cv2.perspectiveTransform(template.corners[None], homography)[0]
        if cv2.isContourConvex(corners):
            inlier_count = len(np.unique(targets[is_member][inlier_mask[:, 0] > 0].round()))
            instances.append((inlier_count, np.concatenate([corners.min(axis=0), corners.max(axis=0)])))
    return instances


def detect_objects(templates: list[Template], path: str) -> list[Detection]:
    """Return the boxes in the photo at `path`. The confidence is 1 − 1 / inlier count."""
    image = open_image(path)
    photo = detect_features(image, PHOTO_KEYPOINT_COUNT)
    detections = [
        Detection(path, template.label, 1 - 1 / count, tuple(box.clip(0, 2 * image.size).tolist()))
        for template in templates
        for count, box in find_instances(template, photo)
    ]
    detections.sort(key=lambda detection: -detection.confidence)
    boxes, labels = (np.array([getattr(detection, name) for detection in detections]) for name in ("box", "label"))
    return [detections[index] for index in find_distinct_boxes(boxes, labels)]
