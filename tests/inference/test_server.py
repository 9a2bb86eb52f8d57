import http.client
import json
import re
import signal
import socket
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pytest
from backends import TIMEOUT_SECONDS, ChannelBackend, serve_in_thread
from PIL import Image
from samples import COLORS, build_command

import toughen
from toughen.imaging.decode import encode_png
from toughen.inference.server import MAX_FILES_PER_REQUEST

PNG_BY_COLOR = {name: encode_png(Image.new("RGB", (24, 16), color)) for name, color in COLORS.items()}
MULTIPART_HEADERS = {"Content-Type": "multipart/form-data; boundary=separator"}


class Reply(NamedTuple):
    status: int
    content: object
    headers: object


def connect(port):
    return closing(http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS))


def read_reply(connection):
    response = connection.getresponse()
    return Reply(response.status, json.loads(response.read()), response.headers)


def send_request(port, body=None, headers=None, path="/predict"):
    with connect(port) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        return read_reply(connection)


def start_request(connection, content_length):
    connection.putrequest("POST", "/predict")
    connection.putheader("Content-Length", content_length)
    connection.endheaders()


def encode_multipart(files):
    parts = [
        f'--separator\r\nContent-Disposition: form-data; name="files"; filename="{name}"\r\n\r\n'.encode() + content
        for name, content in files
    ]
    return b"\r\n".join([*parts, b"--separator--\r\n"])


@pytest.fixture(scope="module")
def port():
    with serve_in_thread(ChannelBackend(["<b>red</b>", "绿", "blue\udcff"]), max_body_megabytes=3) as server_port:
        yield server_port


def test_body_and_multipart_files_give_rows_in_order(port):
    (row,) = send_request(port, PNG_BY_COLOR["red"]).content
    assert (row["path"], row["label"], row["unknown"]) == (None, "<b>red</b>", False)
    assert row["confidence"] == pytest.approx(200 / 290)
    body = encode_multipart([("b.png", PNG_BY_COLOR["blue"]), ("é.png", PNG_BY_COLOR["green"])])
    rows = send_request(port, body, MULTIPART_HEADERS).content
    assert [(row["path"], row["label"]) for row in rows] == [("b.png", "blue\udcff"), ("é.png", "绿")]


def test_schema_describes_the_rows_and_the_errors(port):
    schema = send_request(port, path="/openapi.json").content
    operation = schema["paths"]["/predict"]["post"]
    assert {parameter["name"] for parameter in operation["parameters"]} == {
        "every_face",
        "every_object",
        "min_confidence",
    }
    assert {"200", "400", "413", "503"} <= set(operation["responses"])
    (row,) = send_request(port, PNG_BY_COLOR["red"]).content
    assert schema["components"]["schemas"]["PredictionRow"]["required"] == list(row)
    assert send_request(port, path="/health").status == 200
    assert send_request(port, path="/docs").status == 404


@pytest.mark.parametrize(
    ("body", "headers", "query", "expected_cause"),
    [
        (b"", None, "", "empty"),
        (b"plain text", None, "", "not an image"),
        (encode_png(Image.effect_noise((64, 64), 50))[:-500], None, "", "truncated"),
        (encode_multipart([("a.png", PNG_BY_COLOR["red"]), ("b.png", b"text")]), MULTIPART_HEADERS, "", "b.png"),
        (encode_multipart([("a", b"")] * (MAX_FILES_PER_REQUEST + 1)), MULTIPART_HEADERS, "", "64"),
        (encode_multipart([]), MULTIPART_HEADERS, "", "multipart"),
        (b"text", {"Content-Type": "multipart/form-data"}, "", "boundary"),
        (PNG_BY_COLOR["red"], None, "?every_face=true", "--crop face"),
        (PNG_BY_COLOR["red"], None, "?every_object=true", "detector"),
    ],
    ids=["empty", "text", "truncated", "one-file", "file-count", "no-file", "boundary", "every-face", "every-object"],
)
def test_invalid_request_gets_400_with_the_cause(port, body, headers, query, expected_cause):
    reply = send_request(port, body, headers, f"/predict{query}")
    assert reply.status == 400
    assert expected_cause in reply.content["detail"]


def test_path_in_a_request_is_not_opened(port, tmp_path):
    path = tmp_path / "red.png"
    path.write_bytes(PNG_BY_COLOR["red"])
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"><image href="{path}"/></svg>'
    for body in (str(path), path.as_uri(), json.dumps({"path": str(path)}), svg):
        assert send_request(port, body.encode()).status == 400
    assert send_request(port, encode_multipart([(path, b"")]), MULTIPART_HEADERS).status == 400
    (row,) = send_request(port, encode_multipart([(path, PNG_BY_COLOR["green"])]), MULTIPART_HEADERS).content
    assert row["label"] == "绿"


def test_large_multipart_file_stays_in_memory(port, monkeypatch):
    monkeypatch.delattr(tempfile.SpooledTemporaryFile, "rollover")
    content = encode_png(Image.fromarray(np.random.default_rng(0).integers(0, 256, (800, 800, 3), np.uint8)))
    assert len(content) > 2**20
    assert send_request(port, encode_multipart([("noise.png", content)]), MULTIPART_HEADERS).status == 200


def test_oversized_body_gets_413(port):
    with connect(port) as connection:
        start_request(connection, 3 * 10**6 + 1)
        assert read_reply(connection).status == 413
    # An iterable is sent in chunks, without a declared length.
    assert send_request(port, iter([bytes(10**6)] * 4)).status == 413
    assert send_request(port, bytes(3 * 10**6)).status == 400


def test_full_queue_gets_503_and_admitted_requests_finish():
    has_started, may_finish = threading.Event(), threading.Event()

    class BlockingBackend(ChannelBackend):
        def classify_batches(self, batches):
            has_started.set()
            assert may_finish.wait(TIMEOUT_SECONDS)
            return super().classify_batches(batches)

    with serve_in_thread(BlockingBackend(), max_queue=1) as port, ThreadPoolExecutor(1) as executor:
        first_reply = executor.submit(send_request, port, PNG_BY_COLOR["red"])
        assert has_started.wait(TIMEOUT_SECONDS)
        second_reply, health_reply = send_request(port, PNG_BY_COLOR["red"]), send_request(port, path="/health")
        may_finish.set()
        assert (second_reply.status, second_reply.headers["Retry-After"], health_reply.status) == (503, "1", 200)
        assert first_reply.result().content[0]["label"] == "red"
        assert send_request(port, PNG_BY_COLOR["blue"]).content[0]["label"] == "blue"


def test_stalled_body_gets_408_and_frees_the_queue():
    with serve_in_thread(ChannelBackend(), max_queue=1, body_timeout=0.5) as port:
        with connect(port) as connection:
            start_request(connection, 100)
            assert read_reply(connection).status == 408
        assert send_request(port, b"").status == 400


def test_command_answers_concurrent_clients_and_finishes_a_request_after_sigterm(archive, data):
    paths = sorted(data.glob("test/*/*"))
    expected_rows = [row | {"path": None} for path in paths for row in toughen.predict(archive, path)]
    with subprocess.Popen(build_command("serve", archive, "--port", 0), stderr=subprocess.PIPE, text=True) as process:
        try:
            port = int(re.search(r"http://127\.0\.0\.1:(\d+)/", process.stderr.readline())[1])
            with ThreadPoolExecutor(16) as executor:
                replies = list(executor.map(lambda path: send_request(port, path.read_bytes()), paths))
            assert [row for reply in replies for row in reply.content] == expected_rows
            with connect(port) as connection:
                start_request(connection, paths[0].stat().st_size)
                # The server has read the first request's headers by the time it answers a later connection.
                assert send_request(port, path="/health").status == 200
                process.send_signal(signal.SIGTERM)
                with pytest.raises(subprocess.TimeoutExpired):
                    process.wait(0.5)
                connection.send(paths[0].read_bytes())
                assert read_reply(connection).content == expected_rows[:1]
            assert (process.wait(TIMEOUT_SECONDS), process.stderr.read()) == (0, "")
        finally:
            process.kill()


def test_occupied_port_is_reported(shell, archive):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = shell("serve", archive, "--port", listener.getsockname()[1])
        assert (result.status, "--port" in result.err) == (2, True)
