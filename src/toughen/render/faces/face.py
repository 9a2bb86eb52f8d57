"""`Face`: the subject that is fitted to one image of a person."""

import math
import os
from collections.abc import Iterable
from typing import cast

import numpy as np
import torch
from PIL import Image

from toughen.core.errors import NoFaceError, require_choice, require_range
from toughen.core.progress import logger
from toughen.faces.alignment import compute_face_frame
from toughen.faces.landmark_indices import LANDMARK_COUNT
from toughen.faces.search import DetectedFace, find_face
from toughen.imaging.crop import Frame, crop_frame, transform_points
from toughen.imaging.decode import ImageSource
from toughen.preprocessing import CROPS, PreparedImage
from toughen.render.camera import measure_brightness
from toughen.render.faces import generic_mesh
from toughen.render.faces.face_ranges import sample_face_ranges
from toughen.render.faces.face_scene import build_face_scene
from toughen.render.faces.head import (
    TEXTURE_MARGIN,
    TEXTURE_OVERSAMPLING,
    TexturedHead,
    compute_delighting_gains,
    fit_head,
)
from toughen.render.faces.procrustes import fit_rotation_and_scale
from toughen.render.lighting import Lighting
from toughen.render.primitives import compute_yaw_and_pitch
from toughen.render.renderer import render_surfaces
from toughen.render.scene import Scene
from toughen.render.scene_ranges import SceneRanges
from toughen.render.scene_rendering import MAX_RENDER_SIZE, render_scenes
from toughen.render.subject import SceneAssets
from toughen.render.surface import pack_texture
from toughen.runtime.image_tensors import Preprocessing

# Gray levels that are added to sampled colors, so that ratios between them stay bounded for black pixels.
_BLACK_LEVEL_OFFSET = 10.0
# The size in pixels of the render from which automatic gain takes its target brightness.
_METERING_SIZE = 24


class Face(TexturedHead):
    """A 3D head fitted to one image, with that image as its texture. Create one with `from_photo`."""

    @classmethod
    def from_photo(cls, photo: ImageSource, crop: str = "face", size: int = 512) -> Face:
        """Fit a head to the largest face in an image. A warning is logged if the image has several faces.

        Args:
            photo: A path, a PIL image or a (3, H, W) tensor.
            crop: The framing of renders: "face" for the head, "aligned" or "five-point" for the input of a face
                recognition network, or "none" for the framing of `photo`.
            size: The largest render size, in pixels, for which the texture keeps full detail. From 1 to 4,096.

        Returns:
            The fitted face.

        Raises:
            NoFaceError: If no face is detected.
            UnreadableImageError: If `photo` cannot be decoded.
            ToughenError: If `crop` is unknown or `size` is out of range.
        """
        require_choice("crop", crop, CROPS)
        require_range("size", size, 1, MAX_RENDER_SIZE)
        source_name = repr(os.fspath(photo)) if isinstance(photo, str | os.PathLike) else "the image"
        detected_face = find_face(photo, size, quick=False)
        if detected_face is None:
            raise NoFaceError(f"Found no face in {source_name}. Use an image with a clearly visible face.")
        if detected_face.face_count > 1:
            logger.warning(f"Found {detected_face.face_count} faces in {source_name}. Using the largest.")
        return cls._fit_detected_face(detected_face, crop, size)

    @classmethod
    def fit_file(cls, path: str, preprocessing: Preprocessing, prepared: PreparedImage | None = None) -> Face | None:
        """Fit a head to the largest face in an image file.

        Args:
            path: The image file.
            preprocessing: The size and crop of the renders.
            prepared: The result of `preprocessing` for this file. Its detected face is reused.

        Returns:
            The fitted face, or None if no face is detected.

        Raises:
            UnreadableImageError: If the file cannot be decoded.
        """
        # With crop="none", preprocessing runs no face detection.
        if prepared is not None and preprocessing.crop != "none":
            detected_face = prepared.face
        else:
            detected_face = find_face(path, preprocessing.size, preprocessing.quick_face_search)
        if detected_face is None:
            return None
        return cls._fit_detected_face(detected_face, preprocessing.crop, preprocessing.size)

    @classmethod
    def _fit_detected_face(cls, detected_face: DetectedFace, crop: str, size: int) -> Face:
        image, points = detected_face.image, detected_face.points
        center = points.mean(axis=0)
        face_frame = compute_face_frame(points)
        _, face_width = fit_rotation_and_scale(generic_mesh.POINTS, points)
        # In head coordinates the unit is the face width, the origin is the center of the face, and the eyes are level.
        head_frame = Frame(center[0], center[1], face_width, face_width, face_frame.angle)

        def to_head_coordinates(image_points: np.ndarray) -> np.ndarray:
            return transform_points(image_points, head_frame.compute_image_to_crop()) - 0.5

        landmarks = np.column_stack([to_head_coordinates(points), (points[:, 2] - center[2]) / face_width])
        # The region that renders show: `pixel_frame` in image pixels, and `view_frame` in head coordinates.
        pixel_frame = Frame.from_image(image) if crop == "none" else face_frame
        x, y = to_head_coordinates(np.array(pixel_frame[:2])).tolist()
        view_frame = Frame(
            x, y, pixel_frame.width / face_width, pixel_frame.height / face_width, pixel_frame.angle - head_frame.angle
        )
        head = fit_head(landmarks, background_radius=2 * math.hypot(view_frame.width, view_frame.height))

        source_size = max(pixel_frame.width, pixel_frame.height)
        texture_size = round(TEXTURE_MARGIN * min(TEXTURE_OVERSAMPLING * size, 2 * source_size))
        texels = crop_frame(image, pixel_frame.scale_size(TEXTURE_MARGIN), texture_size, texture_size)
        head_to_uv = view_frame.scale_size(TEXTURE_MARGIN).compute_image_to_crop()
        uv = transform_points(head.vertices, head_to_uv).astype(np.float32)
        columns, rows = (uv[:LANDMARK_COUNT] * texture_size).clip(0, texture_size - 1).astype(int).T
        landmark_colors = ((texels[rows, columns] + _BLACK_LEVEL_OFFSET) / (255 + _BLACK_LEVEL_OFFSET)) ** 2
        return cls(
            head,
            pack_texture(Image.fromarray(texels)),
            uv,
            gains=compute_delighting_gains(head, landmark_colors),
            brightness=min(1, 1.4 * float(np.percentile(landmark_colors, 95))),
            tone=landmark_colors.mean(axis=0).astype(np.float32),
            crop_frame=compute_face_frame(head.vertices[:LANDMARK_COUNT]),
            photo_frame=view_frame if crop == "none" else None,
            crop=crop,
        )

    @property
    def pose(self) -> tuple[float, float]:
        """The yaw and pitch of the face in the source image, in degrees."""
        return compute_yaw_and_pitch(self.head.pose)

    @property
    def is_grayscale(self) -> bool:
        """Whether the face's mean color has no chroma."""
        return bool(np.ptp(self.tone) < 1e-4)

    def render(
        self, scenes: Scene | Iterable[Scene], size: int = 120, donor: Face | None = None, twin: Face | None = None
    ) -> torch.Tensor:
        """Render the face on all cores. The same arguments always give the same images.

        Args:
            scenes: One scene or several.
            size: The width and height of each image in pixels, from 1 to 4,096.
            donor: Any other face, as the source of hair, neck and background. Without it, `Scene.surroundings` has
                no effect.
            twin: Another face of the same person, as the source of skin. Without it, `Scene.blend` has no effect.

        Returns:
            uint8 (N, 3, size, size), with one image per scene.

        Raises:
            ToughenError: If `size` is out of range.
        """

        def draw_scene(scene: Scene, image: np.ndarray) -> float | None:
            surfaces, view, lighting = build_face_scene(self, scene, size, donor, twin)
            render_surfaces(surfaces, view, lighting, image)
            if not scene.auto_gain:
                return None
            # Automatic gain targets the same view under the source image's lighting, which preserves the skin tone.
            unlit_image = np.zeros((3, _METERING_SIZE, _METERING_SIZE), np.uint8)
            render_surfaces(surfaces, view * (_METERING_SIZE / size), Lighting(), unlit_image, antialias=False)
            return measure_brightness(unlit_image)

        return render_scenes(scenes, size, draw_scene)

    def ranges(self, class_size: int) -> SceneRanges:
        """Choose the ranges of the next training scene, with torch's random generator.

        Args:
            class_size: The number of images of this person, at least 1.

        Returns:
            The full ranges with probability 1/√`class_size`, and otherwise `SceneRanges.mild()`. With
            `crop="aligned"`, ranges with one dominant effect, such as harsh lighting or a mask.
        """
        return sample_face_ranges(self.crop, class_size, self.is_grayscale)

    def render_sample(self, scene: Scene, preprocessing: Preprocessing, assets: SceneAssets) -> torch.Tensor:
        """Render one training image.

        Args:
            scene: The parameters of the render.
            preprocessing: Its `size` is the size of the render.
            assets: The `donor` and `twin` of `render`. The background is not used.

        Returns:
            uint8 (3, size, size).
        """
        return self.render(scene, preprocessing.size, cast(Face, assets.donor), cast(Face, assets.twin))[0]
