"""A backend whose output follows from the pixels, and a server thread, for the tests of the inference package."""

import contextlib
import socket
import threading

import numpy as np
import uvicorn

from toughen.inference.backend import BackendOutput
from toughen.inference.server import ServerLimits, create_app
from toughen.preprocessing import ArrayPreprocessing

TIMEOUT_SECONDS = 60


class ChannelBackend:
    """The probabilities are proportional to the mean red, green and blue. A gray image is unknown."""

    object_detector = None

    def __init__(self, classes=("red", "green", "blue"), crop="none"):
        self.classes = list(classes)
        self.preprocessing = ArrayPreprocessing(16, crop)

    def classify_batches(self, batches):
        means = np.concatenate(list(batches)).mean(axis=(1, 2)) + 1e-6
        probabilities = means / means.sum(axis=1, keepdims=True)
        scores = 1 - probabilities.max(axis=1)
        return BackendOutput(probabilities, scores, scores > 0.65)


@contextlib.contextmanager
def serve_in_thread(backend, max_body_megabytes=50, max_queue=8, body_timeout=TIMEOUT_SECONDS):
    """Yield the loopback port of a server for `backend`."""
    app = create_app(backend, ServerLimits(max_body_megabytes, max_queue, body_timeout))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=5))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()
