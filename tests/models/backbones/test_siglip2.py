import http.server
import threading

import pytest
import safetensors.torch
import skimage.data
import torch
from huggingface_hub import constants
from torch.nn.functional import cosine_similarity

from toughen.core.downloads import ModelUnavailableError
from toughen.models.backbones import siglip2
from toughen.models.registry import create_backbone
from toughen.runtime.image_tensors import Preprocessing


def test_features_match_the_reference_implementation():
    from transformers import SiglipVisionConfig, SiglipVisionModel

    with torch.device("meta"):
        reference = SiglipVisionModel(SiglipVisionConfig())
    reference.load_state_dict(siglip2.read_tower_weights(), assign=True)
    reference.embeddings.position_ids = torch.arange(196)[None]
    images = Preprocessing(224)(skimage.data.coffee())[None] / 255
    backbone = create_backbone(siglip2.SIGLIP2_NAME, 224, pretrained=True, frozen=True)
    with torch.no_grad():
        expected = reference.eval()(2 * images - 1)
        integer_features = backbone.extract_features(images)[:, :768]
        float_features = backbone.extract_features(images.clone().requires_grad_())[:, :768]
        torch.testing.assert_close(backbone.pool(expected.last_hidden_state), expected.pooler_output, atol=1e-3, rtol=0)
    assert cosine_similarity(integer_features, expected.pooler_output) > 0.985
    assert cosine_similarity(float_features, expected.pooler_output) > 0.99


@pytest.fixture
def hub(monkeypatch):
    """A local server with one safetensors file, which records the number of bytes that it sends."""
    tensors = {"text_model.a": torch.randn(50_000), "vision_model.a": torch.randn(300), "vision_model.b": torch.ones(7)}
    content = safetensors.torch.save(tensors)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            body = content[start : last + 1] if server.status == 206 else b""
            server.sent_byte_count += len(body)
            self.send_response(server.status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.tensors, server.status, server.sent_byte_count = tensors, 206, 0
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", f"http://127.0.0.1:{server.server_port}/file")
        monkeypatch.setattr(siglip2, "_DOWNLOAD_CHUNK_BYTES", 500)
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield server
        server.shutdown()


def test_only_the_image_tower_is_downloaded(hub):
    tensors = safetensors.torch.load(siglip2._download_tower())
    torch.testing.assert_close(tensors, {name: hub.tensors[name] for name in ("vision_model.a", "vision_model.b")})
    assert hub.sent_byte_count < 2000


@pytest.mark.parametrize("status", [200, 206, 404])
def test_a_wrong_response_is_an_error_and_is_not_cached(hub, status, monkeypatch, tmp_path):
    hub.status = status
    monkeypatch.setenv("TOUGHEN_CACHE", str(tmp_path))
    monkeypatch.delenv("TOUGHEN_MODELS")
    with pytest.raises(ModelUnavailableError, match="TOUGHEN_MODELS"):
        siglip2.read_tower_weights()
    assert not list(tmp_path.rglob("*.safetensors"))
