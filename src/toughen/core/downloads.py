"""Third-party model files: read from `TOUGHEN_MODELS` or downloaded once, and always verified against a hash."""

import hashlib
import http.client
import os
import urllib.request
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from toughen.core.atomic_files import create_cache_directory, get_cache_directory, write_atomically
from toughen.core.errors import ToughenError

DOWNLOAD_TIMEOUT_SECONDS = 10.0


class ModelUnavailableError(ToughenError):
    """A model's file, or the library that runs it, is not available on this machine."""


def read_model_files(
    sha256_by_name: Mapping[str, str], fetch: Callable[[], Mapping[str, bytes]], recovery_hint: str
) -> dict[str, bytes]:
    """Read model files from any depth under `TOUGHEN_MODELS`, else from the cache, else from `fetch`.

    Args:
        sha256_by_name: The expected hexadecimal digest of each file, by file name.
        fetch: Downloads the files and returns their content by name. The results are cached.
        recovery_hint: How to obtain the files manually. It is appended to every error message.

    Returns:
        The verified content of each file, by name.

    Raises:
        ModelUnavailableError: If the download fails, or a downloaded file or one under `TOUGHEN_MODELS` has the
            wrong hash.
        ToughenError: If a file must be downloaded and the cache directory is unwritable.
    """
    content_by_name: dict[str, bytes] = {}
    if models_directory := os.environ.get("TOUGHEN_MODELS"):
        content_by_name = _read_verified_files(Path(models_directory), sha256_by_name)
        for name in sha256_by_name.keys() - content_by_name.keys():
            if any(Path(models_directory).rglob(name)):
                raise ModelUnavailableError(
                    f"TOUGHEN_MODELS is {models_directory}, where {name} failed its hash check. {recovery_hint}"
                )
    if len(content_by_name) == len(sha256_by_name):
        return content_by_name

    cache_directory = get_cache_directory() / "models"
    content_by_name |= _read_verified_files(cache_directory, sha256_by_name)
    missing_names = [name for name in sha256_by_name if name not in content_by_name]
    if not missing_names:
        return content_by_name

    create_cache_directory()  # An unwritable cache fails before the download.
    try:
        downloads = fetch()
    except ModelUnavailableError as error:
        raise ModelUnavailableError(f"{error} {recovery_hint}") from error
    for name in missing_names:
        if not _has_digest(downloads.get(name, b""), sha256_by_name[name]):
            raise ModelUnavailableError(f"The downloaded {name} failed its hash check. {recovery_hint}")
    create_cache_directory(cache_directory.name)
    for name in missing_names:
        content_by_name[name] = downloads[name]
        write_atomically(cache_directory / name, downloads[name])
    return content_by_name


def are_model_files_cached(names: Iterable[str]) -> bool:
    """Return whether each of `names` exists under `TOUGHEN_MODELS` or in the cache. Hashes are not checked."""
    directories = [get_cache_directory() / "models"]
    if models_directory := os.environ.get("TOUGHEN_MODELS"):
        directories.insert(0, Path(models_directory))
    return all(any(any(directory.rglob(name)) for directory in directories) for name in names)


def download_bytes(url: str, max_bytes: int, timeout: float = DOWNLOAD_TIMEOUT_SECONDS) -> bytes:
    """Download a URL without retries, so that an offline machine fails quickly.

    Args:
        url: The address to request.
        max_bytes: The length at which the response body is truncated.
        timeout: The socket timeout in seconds.

    Returns:
        The response body.

    Raises:
        ModelUnavailableError: If the request fails or times out.
    """
    try:
        with urllib.request.urlopen(url, timeout=timeout) as response:
            return bytes(response.read(max_bytes))
    except (OSError, http.client.HTTPException) as error:
        raise ModelUnavailableError(f"Cannot download {url}: {getattr(error, 'reason', error)}.") from error


def _has_digest(content: bytes, sha256: str) -> bool:
    return hashlib.sha256(content).hexdigest() == sha256


def _read_verified_files(directory: Path, sha256_by_name: Mapping[str, str]) -> dict[str, bytes]:
    content_by_name = {}
    for name, sha256 in sha256_by_name.items():
        for path in filter(Path.is_file, directory.rglob(name)):
            content = path.read_bytes()
            if _has_digest(content, sha256):
                content_by_name[name] = content
    return content_by_name
