"""`toughen serve`."""

from toughen.commands.predictor import load_backend
from toughen.core.atomic_files import PathLike
from toughen.inference.server import ServerLimits, run_server


def serve(
    model: PathLike,
    host: str = "127.0.0.1",
    port: int = 8000,
    *,
    max_body_megabytes: float = 50,
    max_queue: int = 64,
    device: str | None = None,
) -> None:
    """Serve a model over HTTP until SIGTERM or SIGINT, then finish the requests in progress and return.

    Args:
        model: A .zip file from `toughen.export`, or the `out` directory of `toughen.train`.
        host: The address to listen on. The server has no authentication.
        port: The TCP port. 0 selects a free one. The URL is logged.
        max_body_megabytes: The size above which a request's body gets status 413, in units of 10⁶ bytes.
        max_queue: The number of unfinished requests at which another gets status 503.
        device: For a run directory, a torch device such as "cpu" or "cuda:1". None selects a GPU if there is one.

    Raises:
        ToughenError: If `model` cannot be loaded, the address cannot be bound, or a limit is out of range.
    """
    limits = ServerLimits(max_body_megabytes, max_queue)
    run_server(load_backend(model, device), host, port, limits)
