"""`toughen predict`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from toughen.commands.predictor import load_backend
from toughen.core.atomic_files import PathLike
from toughen.imaging.decode import ImageSource
from toughen.inference.class_sorter import ClassSorter
from toughen.inference.csv_writer import require_replaceable, write_csv
from toughen.inference.file_copies import list_source_files
from toughen.inference.pipeline import PredictionPipeline, to_source_list
from toughen.inference.prediction import DEFAULT_FPS


def predict(
    run: PathLike,
    images: ImageSource | Iterable[ImageSource],
    *,
    csv: PathLike | None = None,
    sort_into: PathLike | None = None,
    draw: PathLike | None = None,
    every_face: bool = False,
    every_object: bool = False,
    min_confidence: float | None = None,
    fps: float = DEFAULT_FPS,
    device: str | None = None,
) -> list[dict[str, Any]]:
    """Classify images and videos. With a .zip file, it imports no torch.

    Args:
        run: The `out` directory of `toughen.train`, or a .zip file from `toughen.export`.
        images: One source or an iterable of sources. A source is the path of an image, a video or a directory, or a
            PIL image, a tensor, an array, bytes or an open file. A directory stands for the images under it, or for
            its videos if it has no image.
        csv: A file to which the rows are also written.
        sort_into: A directory that receives a copy of each image file, under its class name or under `unknown`.
        draw: A directory that receives a copy of each image or video file, with its labels and boxes drawn on it.
        every_face: Whether each face gets a row with its `box`. The run must crop to faces.
        every_object: Whether each object gets a row with its `box`. The model must have a detector.
        min_confidence: With `every_object`, the threshold on boxes in 0..1, instead of the model's own.
        fps: The maximum number of frames to classify per second of video.
        device: For a run directory, a torch device such as "cpu" or "cuda:1". None selects a GPU if there is one.

    Returns:
        The rows of `Classifier.predict`. That of a video's frame also has `frame`, and `time` in seconds.

    Raises:
        UnreadableImageError: If no image is readable, or an image without a path is unreadable.
        ToughenError: If `run` cannot be loaded, `csv` or `sort_into` would overwrite other data, `sort_into` or `draw`
            is given for an image without a path, or the model does not support `every_face` or `every_object`.
    """
    backend = load_backend(run, device)
    pipeline = PredictionPipeline.from_backend(backend, every_face, every_object, min_confidence)
    sources = to_source_list(images)
    if csv is not None:
        require_replaceable(Path(csv), sources)
    sorter = None if sort_into is None else ClassSorter(Path(sort_into), backend.classes)
    annotation_writer = None
    if draw is not None:
        # Importing OpenCV would slow down every other prediction from a cold start.
        from toughen.inference.drawing import AnnotationWriter

        annotation_writer = AnnotationWriter(Path(draw), backend.preprocessing.levels)
    copiers = [writer.copier for writer in (sorter, annotation_writer) if writer]
    predictions = pipeline.predict(list_source_files(sources, copiers) if copiers else sources, fps)
    rows = pipeline.to_rows(predictions)
    if csv is not None:
        write_csv(Path(csv), rows)
    if sorter:
        sorter.copy_files(rows)
    if annotation_writer:
        annotation_writer.write_copies(predictions)
    return rows
