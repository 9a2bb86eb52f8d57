import bz2
import http.server
import importlib.util
import socket
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import torch

from toughen.core.downloads import ModelUnavailableError, download_bytes
from toughen.models.backbones.dlib_resnet import DLIB_WEIGHTS_FILE, FaceResNet, read_weights


@pytest.fixture(scope="module")
def weights_path():
    """dlib's file in face_recognition_models, which is located without importing it, as that needs pkg_resources."""
    return Path(importlib.util.find_spec("face_recognition_models").origin).parent / "models" / DLIB_WEIGHTS_FILE


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A loopback server that responds with its `body`. The model cache is empty."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.request_count += 1
            self.send_response(200 if self.server.body else 404)
            self.end_headers()
            self.wfile.write(self.server.body)

    monkeypatch.setenv("TOUGHEN_MODELS", str(tmp_path / "models"))
    monkeypatch.setenv("TOUGHEN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        http_server.url, http_server.body, http_server.request_count = (
            f"http://127.0.0.1:{http_server.server_port}/weights.bz2",
            b"",
            0,
        )
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield http_server
        http_server.shutdown()


def test_embedding_matches_dlib(weights_path):
    dlib = pytest.importorskip("dlib")
    faces = np.stack([skimage.data.astronaut()[50:200, 150:300], skimage.data.chelsea()[80:230, 150:300]])
    expected = np.array(dlib.face_recognition_model_v1(str(weights_path)).compute_face_descriptor(list(faces)))
    network = FaceResNet()
    network.load_dlib(weights_path.read_bytes())
    assert np.abs(network(torch.from_numpy(faces).permute(0, 3, 1, 2)).detach().numpy() - expected).max() < 1e-5


def test_weights_missing_from_toughen_models_are_downloaded_once(server, weights_path):
    server.body = bz2.compress(weights_path.read_bytes(), 1)
    assert read_weights(server.url) == read_weights(server.url) == weights_path.read_bytes()
    assert server.request_count == 1


def test_weights_nested_in_toughen_models_are_not_downloaded(server, weights_path, tmp_path):
    directory = tmp_path / "models" / "nested" / "directory"
    directory.mkdir(parents=True)
    (directory / DLIB_WEIGHTS_FILE).symlink_to(weights_path)
    assert not FaceResNet.from_pretrained(server.url).training
    assert server.request_count == 0


@pytest.mark.parametrize(
    ("body", "cause"),
    [(b"", "Not Found"), (b"<html>Log in</html>", "hash check"), (bz2.compress(b"other weights"), "hash check")],
)
def test_invalid_response_is_rejected_and_not_cached(server, tmp_path, body, cause):
    server.body = body
    with pytest.raises(ModelUnavailableError, match=f"{cause}.*TOUGHEN_MODELS"):
        read_weights(server.url)
    assert not list((tmp_path / "cache").rglob("*"))


def test_download_from_an_unresponsive_server_times_out(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        start_time = time.monotonic()
        with pytest.raises(ModelUnavailableError, match="timed out"):
            download_bytes(f"http://127.0.0.1:{listener.getsockname()[1]}/", 100, timeout=0.1)
    assert time.monotonic() - start_time < 5
