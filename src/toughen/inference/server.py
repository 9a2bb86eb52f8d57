"""The HTTP server: a FastAPI application around a backend, and the uvicorn process that runs it."""

import asyncio
import contextlib
import json
import signal
import socket
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import resources
from typing import Annotated, Any, NamedTuple

import numpy as np
import uvicorn
from fastapi import FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from toughen.core.errors import ToughenError, require_range
from toughen.core.progress import logger
from toughen.core.threads import get_thread_count
from toughen.inference.backend import Backend
from toughen.inference.pipeline import PredictionPipeline
from toughen.inference.prediction import Row

MAX_FILES_PER_REQUEST = 64
SHUTDOWN_TIMEOUT_SECONDS = 30
# The file and media type of each URL path of the page.
_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src blob: data:; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
}
_RETRY_HEADERS = {"Retry-After": "1"}
_BINARY_SCHEMA = {"type": "string", "format": "binary"}
_REQUEST_BODY_SCHEMA = {
    "required": True,
    "content": {
        "application/octet-stream": {"schema": _BINARY_SCHEMA},
        "multipart/form-data": {
            "schema": {"type": "object", "properties": {"files": {"type": "array", "items": _BINARY_SCHEMA}}}
        },
    },
}
_DESCRIPTION_BY_ERROR_STATUS = {
    400: "An image is unreadable, or the model does not support an option of the query.",
    408: "The body did not arrive in time.",
    413: "The body is too large.",
    503: "The queue is full. Retry after the seconds in Retry-After.",
}


@dataclass(frozen=True)
class ServerLimits:
    """The bounds on the memory and time that requests can occupy.

    Attributes:
        max_body_megabytes: The size of a request's body, in units of 10⁶ bytes.
        max_queue: The number of requests that are being received, are waiting or are running.
        body_timeout: The time in which a request's body must arrive, in seconds.

    Raises:
        ToughenError: If a limit is out of range.
    """

    max_body_megabytes: float
    max_queue: int
    body_timeout: float = 60

    def __post_init__(self) -> None:
        require_range("--max-body-megabytes", self.max_body_megabytes, 0.001, 10_000)
        require_range("--max-queue", self.max_queue, 1, 100_000)


class TopClass(BaseModel):
    """A class and its probability."""

    label: str
    confidence: float


class PredictionRow(BaseModel):
    """A row of `toughen predict --json`."""

    path: str | None = Field(description="The name of the multipart file, or null for an image in the body.")
    label: str = Field(description="The most probable class, even if the image is unknown.")
    confidence: float = Field(description="The probability of the label, in 0..1.")
    unknown: bool = Field(description="Whether the image belongs to none of the classes.")
    score: float = Field(description="The out-of-distribution score. Higher means more likely unknown.")
    top: list[TopClass] = Field(description="The five most probable classes, in descending order.")
    reason: str | None = Field(None, description="From a face model: why the image is unknown, if that is known.")
    box: tuple[int, int, int, int] | None = Field(
        None, description="With every_face or every_object: left, top, right and bottom in the upright image."
    )


class ModelDescription(BaseModel):
    """The served model."""

    classes: list[str]
    every_face: bool = Field(description="Whether the model supports this option of /predict.")
    every_object: bool = Field(description="Whether the model supports this option of /predict.")


class ErrorDescription(BaseModel):
    """The cause of an error."""

    detail: str


class _AsciiJsonResponse(JSONResponse):
    """Escapes non-ASCII text, because a class name from a file system may be unencodable in UTF-8."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()


class _InMemoryMultiPartParser(MultiPartParser):
    # The default moves a file of over 1 MB to disk. 0 means no limit.
    spool_max_size = 0


class _Upload(NamedTuple):
    file_name: str | None
    content: bytes


class _RequestCounter:
    """Counts the admitted requests. Only the event loop's thread uses it."""

    def __init__(self, max_count: int) -> None:
        self._max_count = max_count
        self._count = 0

    @contextlib.contextmanager
    def admit_request(self) -> Iterator[None]:
        if self._count >= self._max_count:
            raise HTTPException(503, f"The queue is full ({self._max_count} requests). Retry later.", _RETRY_HEADERS)
        self._count += 1
        try:
            yield
        finally:
            self._count -= 1


def create_app(backend: Backend, limits: ServerLimits) -> FastAPI:
    """Create the application. It keeps uploads in memory, and predicts on `get_thread_count()` threads.

    Args:
        backend: The model.
        limits: The bounds on requests.

    Returns:
        An ASGI application with `/predict`, `/model`, `/health`, `/openapi.json` and the page.
    """
    executor = ThreadPoolExecutor(get_thread_count())
    counter = _RequestCounter(limits.max_queue)

    @contextlib.asynccontextmanager
    async def manage_executor(_: FastAPI) -> AsyncIterator[None]:
        with executor:
            yield

    # FastAPI's documentation pages load their scripts from a CDN.
    app = FastAPI(title="toughen", version="1", docs_url=None, redoc_url=None, lifespan=manage_executor)
    error_responses: dict[int | str, dict[str, Any]] = {
        status: {"description": description, "model": ErrorDescription}
        for status, description in _DESCRIPTION_BY_ERROR_STATUS.items()
    }

    @app.post(
        "/predict",
        operation_id="predict",
        response_model=list[PredictionRow],
        responses=error_responses,
        openapi_extra={"requestBody": _REQUEST_BODY_SCHEMA},
    )
    async def predict(
        request: Request,
        every_face: Annotated[bool, Query(description="Return a row and a box for each face.")] = False,
        every_object: Annotated[bool, Query(description="Return a row and a box for each object.")] = False,
        min_confidence: Annotated[float | None, Query(description="Replaces the threshold on boxes.")] = None,
    ) -> Response:
        """Classify the image in the body, or each file of a multipart body."""
        try:
            pipeline = PredictionPipeline.from_backend(backend, every_face, every_object, min_confidence)
        except ToughenError as error:
            raise HTTPException(400, str(error)) from None
        rows = []
        with counter.admit_request():
            for upload in await _read_uploads(request, limits):
                rows += await asyncio.wrap_future(executor.submit(_predict_upload, pipeline, upload))
        return _AsciiJsonResponse(rows)

    @app.get("/model", operation_id="describe_model", response_model=ModelDescription)
    async def describe_model() -> Response:
        """Return the class names, and the options of /predict that the model supports."""
        options = {name: _supports_option(backend, name) for name in ("every_face", "every_object")}
        return _AsciiJsonResponse({"classes": backend.classes} | options)

    @app.get("/health", operation_id="check_health")
    async def check_health() -> dict[str, str]:
        """Return status 200. The server listens only once the model is loaded."""
        return {"status": "ok"}

    for url_path, (file_name, media_type) in _PAGE_FILES.items():
        app.add_api_route(url_path, _create_file_endpoint(file_name, media_type), include_in_schema=False)
    return app


def run_server(backend: Backend, host: str, port: int, limits: ServerLimits) -> None:
    """Serve a model until SIGTERM or SIGINT, then finish the requests in progress and return.

    Args:
        backend: The model.
        host: The address to listen on.
        port: The TCP port. 0 selects a free one. The URL is logged.
        limits: The bounds on requests.

    Raises:
        ToughenError: If the address cannot be bound, or the model fails on a blank image.
    """
    # The first prediction loads the face models and allocates the buffers, and so reports any failure at startup.
    PredictionPipeline.from_backend(backend).predict_image(np.zeros((256, 256, 3), np.uint8))
    config = uvicorn.Config(
        create_app(backend, limits), log_level="warning", timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS
    )
    server = uvicorn.Server(config)
    with _create_listener(host, port) as listener, _stop_on_signals(server):
        url_host = f"[{host}]" if ":" in host else host
        logger.info(f"Serving at http://{url_host}:{listener.getsockname()[1]}/ until Ctrl+C or SIGTERM.")
        server.run([listener])


def _create_listener(host: str, port: int) -> socket.socket:
    require_range("--port", port, 0, 65535)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ToughenError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Choose another --host or --port."
        ) from error
    # Connections inherit this. asyncio would set it only on a socket that it created, and a reply would wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextlib.contextmanager
def _stop_on_signals(server: uvicorn.Server) -> Iterator[None]:
    """Replace the default handlers, to which uvicorn passes a signal after its shutdown, so that the status is 0."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous_handler = signal.signal(number, lambda *_: setattr(server, "should_exit", True))
                stack.callback(signal.signal, number, previous_handler)
        yield


def _create_file_endpoint(file_name: str, media_type: str) -> Callable[[], Any]:
    content = resources.files(__package__).joinpath("page", file_name).read_bytes()

    async def get_file() -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return get_file


def _supports_option(backend: Backend, name: str) -> bool:
    try:
        PredictionPipeline.from_backend(backend, **{name: True})
    except ToughenError:
        return False
    return True


async def _read_uploads(request: Request, limits: ServerLimits) -> list[_Upload]:
    chunks = _iter_body_chunks(request, limits.max_body_megabytes)
    try:
        async with asyncio.timeout(limits.body_timeout):
            if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
                return [_Upload(None, b"".join([chunk async for chunk in chunks]))]
            form = await _InMemoryMultiPartParser(request.headers, chunks, max_files=MAX_FILES_PER_REQUEST).parse()
    except TimeoutError:
        message = f"The body did not arrive within {limits.body_timeout:g} s. Send a smaller image."
        raise HTTPException(408, message, {"Connection": "close"}) from None
    except ClientDisconnect:
        raise HTTPException(400, "The connection closed before the end of the body.") from None
    except MultiPartException as error:
        raise HTTPException(400, f"Cannot parse the multipart body: {error.message}") from None
    files = [value for _, value in form.multi_items() if isinstance(value, UploadFile)]
    uploads = [_Upload(file.filename, await file.read()) for file in files]
    await form.close()
    if not uploads:
        raise HTTPException(400, "The multipart body has no file. Send each image as a part with a filename.")
    return uploads


async def _iter_body_chunks(request: Request, max_megabytes: float) -> AsyncGenerator[bytes]:
    def require_size_limit(byte_count: int) -> None:
        if byte_count > max_megabytes * 10**6:
            raise HTTPException(413, f"The body exceeds the limit of {max_megabytes:g} MB. Send a smaller image.")

    # A chunked body has no declared length.
    require_size_limit(int(request.headers.get("content-length", 0)))
    received_bytes = 0
    async for chunk in request.stream():
        received_bytes += len(chunk)
        require_size_limit(received_bytes)
        yield chunk


def _predict_upload(pipeline: PredictionPipeline, upload: _Upload) -> list[Row]:
    """Return the rows of `upload`. Its file name is only copied into them."""
    try:
        return pipeline.to_rows(pipeline.predict_image(upload.content, upload.file_name))
    except MemoryError:
        raise HTTPException(503, "The server is out of memory. Send a smaller image.", _RETRY_HEADERS) from None
    except ToughenError as error:
        prefix = f"{upload.file_name!r}: " if upload.file_name else ""
        raise HTTPException(400, f"{prefix}{error}") from None
