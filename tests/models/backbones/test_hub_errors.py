import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import httpx2
import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from toughen import ToughenError
from toughen.models.registry import create_backbone


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A local server in place of the hub, with an empty cache. It answers every request with `hub.status`."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(state.status)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_CONNECT = do_HEAD

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        state = SimpleNamespace(status=503, url=f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", state.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", state.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(_http.time, "sleep", lambda _: None)
        huggingface_hub.set_client_factory(lambda: httpx2.Client(trust_env=False))
        yield state
        server.shutdown()
    huggingface_hub.set_client_factory(_http.default_client_factory)


def get_error_message(model):
    with pytest.raises(ToughenError) as error:
        create_backbone(model, 64, pretrained=True, frozen=True)
    return str(error.value)


@pytest.mark.parametrize("model", ["test_resnet", "hf-hub:owner/name"])
@pytest.mark.parametrize(
    ("status", "expected_hint"), [(403, "access"), (407, "HTTPS_PROXY"), (429, "HF_TOKEN"), (503, "later")]
)
def test_error_names_the_status_and_its_fix(hub, model, status, expected_hint):
    hub.status = status
    message = get_error_message(model)
    assert f"status {status}" in message
    assert expected_hint in message


def test_proxy_that_refuses_a_tunnel_is_named(hub, monkeypatch):
    hub.status = 407
    url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace("http:", "https:")
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
    huggingface_hub.set_client_factory(lambda: httpx2.Client(proxy=hub.url, trust_env=False))
    assert "407 Proxy Authentication Required" in get_error_message("test_resnet")


def test_offline_mode_is_named(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    huggingface_hub.set_client_factory(_http.default_client_factory)
    assert "HF_HUB_OFFLINE is set" in get_error_message("test_resnet")
