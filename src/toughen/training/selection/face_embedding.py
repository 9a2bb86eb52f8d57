"""Identity embeddings of detected faces, for the decisions that precede training."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from toughen.faces.search import DetectedFace, find_face, find_faces
from toughen.imaging.decode import open_image
from toughen.models.backbones.backbone import Backbone
from toughen.models.backbones.dlib_resnet import FACE_EMBEDDING_DIM, FACE_INPUT_SIZE
from toughen.models.registry import FACE_BACKBONE_NAME, create_backbone
from toughen.runtime.image_tensors import stack_images


class FaceEmbedder:
    """dlib's network, loaded on first use. The embeddings of one person are typically less than 0.6 apart."""

    def embed_faces(self, faces: Sequence[DetectedFace]) -> np.ndarray:
        """Return the embeddings (N, 128) of `faces`. Raise `ModelUnavailableError` if the weights are unavailable."""
        crops = stack_images([crop_aligned_face(face) for face in faces])
        with torch.no_grad():
            return self._backbone.extract_features(crops / 255)[:, :FACE_EMBEDDING_DIM].numpy()

    @functools.cached_property
    def _backbone(self) -> Backbone:
        with torch.random.fork_rng(devices=[]):
            return create_backbone(FACE_BACKBONE_NAME, FACE_INPUT_SIZE, pretrained=True, frozen=True)


def crop_aligned_face(face: DetectedFace) -> np.ndarray:
    """Return the input of dlib's network for `face`, uint8 (150, 150, 3)."""
    return face.crop_image(FACE_INPUT_SIZE, "aligned")


def list_faces(path: str, levels: tuple[float, float] | None = None) -> list[DetectedFace]:
    """Return the faces in the image file `path`, the largest first. `levels` is as in `open_image`."""
    source = open_image(path, levels=levels) if levels else path
    largest = find_face(source, FACE_INPUT_SIZE, quick=False)
    if largest is None or largest.face_count == 1:
        return [largest] if largest else []
    left, top, right, bottom = largest.box
    others = [
        face
        for face in find_faces(largest.image)
        if not (left < face.points[:, 0].mean() < right and top < face.points[:, 1].mean() < bottom)
    ]
    return [largest, *others]
