"""The conversion of an image to a network input, shared by training, evaluation and prediction."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from toughen.core.errors import require_choice, require_range
from toughen.faces.framing import Framing
from toughen.faces.search import FACE_SEARCH_SIZE, DetectedFace, find_face
from toughen.imaging.crop import crop_frame
from toughen.imaging.decode import ImageSource, open_image

CROPS = ("none", "face", "aligned", "five-point")
INTERPOLATIONS = ("bilinear", "bicubic")
MIN_SIZE, MAX_SIZE = 16, 2048
# Decoding at a reduced size changes some pixels by one or two gray levels, so it is limited to large images.
MIN_DECODED_SIZE = 256
PIXELS_PER_BATCH = 128 * 32 * 32 * 4

# The values of `PreparedImage.warning`. Runs store them.
NO_FACE = "no face found, so used whole"
NO_FACE_FRAMED = "no face found, so cut where the training photos have theirs"
SEVERAL_FACES = "several faces, of which the largest was used"


class PreparedImage(NamedTuple):
    """A network input, with the result of face detection.

    Attributes:
        pixels: A uint8 array (size, size, 3).
        face: The largest face, or None if there is none or `crop` is "none".
        warning: `NO_FACE`, `NO_FACE_FRAMED`, `SEVERAL_FACES` or None.
    """

    pixels: np.ndarray
    face: DetectedFace | None = None
    warning: str | None = None


@dataclass(frozen=True)
class ArrayPreprocessing:
    """Resizes the full image to a square, or crops its largest face.

    Attributes:
        size: The width and height of the output in pixels, from `MIN_SIZE` to `MAX_SIZE`.
        crop: "none" for the full image, "face" for the head, "aligned" for dlib's network, or "five-point" for ArcFace.
        levels: The stored values (black, white) that map to 0 and 255 in images of more than 8 bits per channel.
        framing: The fixed face position of a data set of pre-cropped images, used when detection fails.
        full_decode: Whether large images are decoded at full resolution, as for an exported model. It is slower.
        lanczos: Whether an axis that is upsampled uses the Lanczos filter. The bilinear filter blurs it.
        faceless_classes: The classes whose images need no face although `crop` searches for one, such as "nobody".
        interpolation: One of `INTERPOLATIONS`, if a pretrained network expects that filter. It overrides `lanczos`.
        quick_face_search: The `quick` argument of `find_face`. Runs of formats 1 and 2 were trained without it.

    Raises:
        ToughenError: If `size` or `crop` is invalid.
    """

    size: int
    crop: str = "none"
    levels: tuple[float, float] | None = None
    framing: Framing | None = None
    full_decode: bool = False
    lanczos: bool = False
    faceless_classes: tuple[str, ...] = ()
    interpolation: str | None = None
    quick_face_search: bool = False

    def __post_init__(self) -> None:
        """Validate `size` and `crop`, and restore the types of the fields that JSON stores as lists."""
        require_range("a size", self.size, MIN_SIZE, MAX_SIZE)
        require_choice("crop", self.crop, CROPS)
        if self.levels:
            object.__setattr__(self, "levels", tuple(self.levels))
        if self.framing:
            object.__setattr__(self, "framing", Framing(*self.framing))
        object.__setattr__(self, "faceless_classes", tuple(self.faceless_classes))

    def prepare(self, source: ImageSource) -> PreparedImage:
        """Decode an image and resize or crop it.

        Args:
            source: Any source that `open_image` accepts.

        Returns:
            The pixels, the detected face and a warning about the detection, if any.

        Raises:
            UnreadableImageError: If the file cannot be decoded.
            ToughenError: If `source` is invalid, or `crop` needs the face models and they are unavailable.
        """
        source = buffer_stream(source)  # The face search may decode it twice.
        if self.levels:
            source = open_image(source, levels=self.levels)
        if self.crop == "none":
            return PreparedImage(self._resize_full_image(source))
        face = find_face(source, self.size, self.quick_face_search)
        if self.framing:
            image = face.image if face else open_image(source, max(FACE_SEARCH_SIZE, self.size))
            if frame := self.framing.select_frame(image, face):
                pixels = crop_frame(image, frame, self.size, self.size)
                return PreparedImage(pixels, face, None if face else NO_FACE_FRAMED)
        if face is None:
            return PreparedImage(self._resize_full_image(source), None, NO_FACE)
        warning = SEVERAL_FACES if face.face_count > 1 else None
        return PreparedImage(face.crop_image(self.size, self.crop), face, warning)

    def find_rejected(self, lacks_face: np.ndarray, predicted_labels: np.ndarray, classes: Sequence[str]) -> np.ndarray:
        """Find the images that are unknown whatever their score: those without a face whose class requires one.

        Args:
            lacks_face: Booleans (N,): whether `prepare` gave each image the warning `NO_FACE`.
            predicted_labels: The index of each image's most probable class, (N,).
            classes: The class names.

        Returns:
            Booleans (N,).
        """
        return lacks_face & ~np.isin(classes, self.faceless_classes)[predicted_labels]

    def _resize_full_image(self, source: ImageSource) -> np.ndarray:
        image = open_image(source, min_size=None if self.full_decode else max(self.size, MIN_DECODED_SIZE))
        if self.full_decode or self.lanczos:
            # Resize the width and then the height, as an exported model does. Pillow's order depends on the shape.
            image = image.resize((self.size, image.height), self._select_filter(image.width))
        return np.asarray(image.resize((self.size, self.size), self._select_filter(image.height)))

    def _select_filter(self, source_length: int) -> Image.Resampling:
        if self.interpolation:
            return Image.Resampling[self.interpolation.upper()]
        if self.lanczos and source_length < self.size:
            return Image.Resampling.LANCZOS
        return Image.Resampling.BILINEAR


def buffer_stream(source: ImageSource) -> ImageSource:
    """Return the bytes of `source` if it is a binary stream that can be read only once, and otherwise `source`."""
    if not hasattr(source, "read") or isinstance(source, io.TextIOBase):
        return source
    return source if hasattr(source, "seekable") and source.seekable() else source.read()


def compute_batch_size(image_size: int) -> int:
    """Return the largest batch size, from 1 to 128, at which squares of `image_size` fit in `PIXELS_PER_BATCH`."""
    return max(1, min(128, PIXELS_PER_BATCH // image_size**2))
