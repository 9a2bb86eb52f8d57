"""Translating the errors of the Hugging Face hub's client into their causes."""

import errno
from collections.abc import Iterator

from huggingface_hub import errors as hub_errors

from toughen.core.errors import ToughenError

_ALTERNATIVES = "put them under TOUGHEN_MODELS, or train from scratch with --model compact"
_STORAGE_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.ENOTDIR, errno.EEXIST)


def make_unavailable_error(model: str, error: BaseException) -> ToughenError:
    """Return the error to raise when fetching the weights or the configuration of `model` failed with `error`."""
    return ToughenError(f"Cannot get the pretrained weights of {model}: {_describe_cause(error)}.")


def _describe_cause(error: BaseException) -> str:
    # The client reports most failures as a missing cache entry, and keeps the original error as its cause.
    causes = list(_iter_causes(error))
    for cause in causes:
        if (status_code := getattr(getattr(cause, "response", None), "status_code", 0)) >= 400:
            return _describe_status(status_code)
        if isinstance(cause, OSError) and cause.filename and cause.errno in _STORAGE_ERRNOS:
            return (
                f"{cause.filename}: {cause.strerror}. Set HF_HOME to a writable directory with free space, "
                f"{_ALTERNATIVES}"
            )
    if not isinstance(error, hub_errors.LocalEntryNotFoundError | hub_errors.OfflineModeIsEnabled):
        return f"{_summarize_error(error)}. Fix that error and run the command again"
    if len(causes) == 1 or any(isinstance(cause, hub_errors.OfflineModeIsEnabled) for cause in causes):
        return f"they are not in the cache, and HF_HUB_OFFLINE is set. Unset it, {_ALTERNATIVES}"
    # A proxy's refusal of an HTTPS tunnel, or an invalid certificate, has no response and is named only by its text.
    return (
        f"they are not in the cache, and the request to huggingface.co failed ({_summarize_error(causes[1])}). "
        f"Check the connection and any proxy, {_ALTERNATIVES}"
    )


def _describe_status(status_code: int) -> str:
    if status_code in (401, 403, 404):
        return f"huggingface.co lacks them or refuses them (status {status_code}). Check the name and your access"
    if status_code == 407:
        return f"the proxy requires authentication (status 407). Put its credentials in HTTPS_PROXY, {_ALTERNATIVES}"
    if status_code == 429:
        return f"huggingface.co limits your requests (status 429). Wait or set HF_TOKEN, {_ALTERNATIVES}"
    return f"huggingface.co answered with an error (status {status_code}). Try again later, {_ALTERNATIVES}"


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _summarize_error(error: BaseException) -> str:
    return str(error).splitlines()[0].rstrip(".") if str(error) else type(error).__name__
