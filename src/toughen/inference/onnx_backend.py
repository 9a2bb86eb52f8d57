"""The backend that runs a MODEL.zip in onnxruntime."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnxruntime

from toughen.core.errors import ToughenError
from toughen.core.threads import map_in_threads
from toughen.core.unknowns import decide_unknown
from toughen.faces.litert_models import register_models
from toughen.inference.backend import BackendOutput
from toughen.inference.keypoints import KeypointVerifier
from toughen.inference.model_archive import ModelArchive, report_archive_damage
from toughen.inference.object_detector import ObjectDetector
from toughen.inference.onnx_sessions import open_session
from toughen.runs.file_names import DETECTOR_FILE, KEYPOINTS_FILE

INPUT_NAME, OUTPUT_NAMES = "pixels", ("logits", "score")
# Larger images run one at a time, so that the activations stay in the processor's cache.
_PIXELS_PER_CALL = 128 * 128


class OnnxBackend:
    """A `Backend` for a model archive. It runs on the CPU, and can be called from several threads at once.

    Args:
        path: A file that `toughen export` wrote.

    Raises:
        ToughenError: If the file is no such archive, is damaged, has a newer format or exceeds the size limits.
        OSError: If the file cannot be opened.
    """

    def __init__(self, path: Path) -> None:
        # The session reads the archive's weights in place, so this reference must outlive it.
        self._archive = archive = ModelArchive.from_file(path)
        self.classes = archive.classes
        self.preprocessing = archive.preprocessing
        # onnxruntime's exception classes have no common base class but `Exception`.
        with report_archive_damage(path, Exception):
            # Packed weights would save 5% per image, but add 120 MB and 0.2 s to the start of SigLIP 2.
            self._session = open_session(archive.graph, archive.weights, packs_weights=False)
            _require_matching_signature(self._session, archive)
            if self.preprocessing.crop != "none":
                register_models(archive.attachments)
            keypoints = archive.attachments.get(KEYPOINTS_FILE)
            self._keypoints = None if keypoints is None else KeypointVerifier.from_bytes(keypoints)
            self.object_detector: ObjectDetector | None = None
            if archive.min_confidence is not None:
                content = archive.attachments.pop(DETECTOR_FILE)
                self.object_detector = ObjectDetector.from_bytes(content, archive.min_confidence, len(self.classes))

    def classify_batches(self, batches: Iterable[np.ndarray]) -> BackendOutput:
        """Classify preprocessed images.

        Args:
            batches: One or more uint8 RGB arrays (B, size, size, 3).

        Returns:
            The probabilities, scores and unknown flags of all the images, in order.

        Raises:
            ToughenError: If the model's output contains NaN.
        """
        chunk_size = max(1, _PIXELS_PER_CALL // self.preprocessing.size**2)
        outputs: list[list[np.ndarray]] = []
        for batch in batches:
            chunks = [batch[start : start + chunk_size] for start in range(0, len(batch), chunk_size)]
            logits, scores = map(np.concatenate, zip(*map_in_threads(self._run_graph, chunks), strict=True))
            if self._keypoints:
                logits, scores = self._keypoints.verify(batch, logits, scores, self._archive.temperature)
            outputs.append([logits, scores])
        logits, scores = map(np.concatenate, zip(*outputs, strict=True))
        if np.isnan(logits).any():
            raise ToughenError("The model's logits contain NaN. Train and export it again.")
        exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
        probabilities = exponentials / exponentials.sum(axis=1, keepdims=True)
        return BackendOutput(probabilities, scores, decide_unknown(scores, self._archive.threshold))

    def _run_graph(self, pixels: np.ndarray) -> list[np.ndarray]:
        return self._session.run(OUTPUT_NAMES, {INPUT_NAME: pixels})


def _require_matching_signature(session: onnxruntime.InferenceSession, archive: ModelArchive) -> None:
    size = archive.preprocessing.size
    expected = [(INPUT_NAME, [size, size, 3]), *zip(OUTPUT_NAMES, ([len(archive.classes)], []), strict=True)]
    actual = [(value.name, value.shape[1:]) for value in (*session.get_inputs(), *session.get_outputs())]
    if actual != expected:
        raise ValueError(f"expected a graph with the per-image shapes {expected}, got {actual}")
