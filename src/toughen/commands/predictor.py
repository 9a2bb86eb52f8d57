"""`toughen.Predictor`, and opening a model from a run directory or a MODEL.zip."""

import os
from collections.abc import Iterable
from pathlib import Path

from toughen.core.atomic_files import PathLike
from toughen.core.errors import ToughenError
from toughen.core.installation import require_full_installation
from toughen.imaging.decode import ImageSource
from toughen.inference.backend import Backend
from toughen.inference.model_archive import ARCHIVE_SUFFIX
from toughen.inference.pipeline import PredictionPipeline
from toughen.inference.prediction import DEFAULT_FPS, Prediction


class Predictor:
    """Loads a model once and classifies images with it. With a MODEL.zip it imports no torch.

    Args:
        model: A .zip file from `toughen.export`, or the `out` directory of `toughen.train`.
        device: For a run directory, a torch device such as "cpu" or "cuda:1". None selects a GPU if there is one.
            A .zip file runs on the CPU.

    Attributes:
        classes: The class names.

    Raises:
        ToughenError: If `model` cannot be loaded, or cannot run on `device`.
    """

    def __init__(self, model: PathLike, device: str | None = None) -> None:
        self._backend = load_backend(model, device)
        self.classes = self._backend.classes

    def predict(
        self,
        images: ImageSource | Iterable[ImageSource],
        *,
        every_face: bool = False,
        every_object: bool = False,
        min_confidence: float | None = None,
        fps: float = DEFAULT_FPS,
    ) -> list[Prediction]:
        """Classify images and videos. It can be called from several threads at once.

        Args:
            images: One source or an iterable of sources. A source is the path of an image, a video or a directory,
                or a PIL image, a tensor, an RGB array, bytes or an open file.
            every_face: Whether each face gets a prediction with its `box`. The model must crop to faces.
            every_object: Whether each object gets a prediction with its `box`. The model must have a detector.
            min_confidence: With `every_object`, the threshold on boxes in 0..1, instead of the model's own.
            fps: The maximum number of frames to classify per second of video.

        Returns:
            The predictions in the order of `images`. An unreadable path is logged and skipped.

        Raises:
            UnreadableImageError: If no source is readable, or an image without a path is unreadable.
            ToughenError: If the model does not support an option, or a directory contains no images or videos.
        """
        pipeline = PredictionPipeline.from_backend(self._backend, every_face, every_object, min_confidence)
        return pipeline.predict(images, fps)


def load_backend(model: PathLike, device: str | None = None) -> Backend:
    """Load a model. Only a run directory imports torch.

    Args:
        model: A .zip file from `toughen.export`, or the `out` directory of `toughen.train`.
        device: For a run directory, a torch device. None selects a GPU if there is one.

    Returns:
        An `OnnxBackend` or a `Classifier`.

    Raises:
        ToughenError: If `model` cannot be loaded, or cannot run on `device`.
    """
    if isinstance(model, str | os.PathLike) and not os.path.isdir(model):
        path = Path(model)
        if not path.exists():
            raise ToughenError(
                f"{path} does not exist. Give a run directory, or a {ARCHIVE_SUFFIX} file from `export`."
            )
        if path.suffix.lower() == ".onnx":
            raise ToughenError(f"{path} is for other runtimes. Give the file of `toughen export RUN --out MODEL.zip`.")
        if device is not None and str(device) != "cpu":
            raise ToughenError(f"{path} runs on the CPU only. For --device {device}, give the run directory.")
        from toughen.inference.onnx_backend import OnnxBackend

        return OnnxBackend(path)
    require_full_installation("Opening a run directory")
    from toughen.models.serialization import load

    return load(model, device)
