"""Output directories. Each belongs to the job that its `toughen.json` describes, and has one writer at a time."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from toughen.core.atomic_files import JOURNAL_FILE, PARTIAL_PREFIX, replay_journal, write_json
from toughen.core.errors import ToughenError, format_truncated_list
from toughen.runs.file_names import CLASSIFIER_FILE, CONFIG_FILE, LOCK_FILE, METADATA_FILE

FORMAT_VERSION = 3
# How a message describes a changed setting whose value is a content hash.
_HASH_DESCRIPTIONS = {"data": "other images", "backgrounds": "other backgrounds"}
# The hashes cover the preprocessed pixels of the training split, so these settings change them for the same files.
_HASH_INPUT_SETTINGS = ("size", "crop", "levels", "task", "preset", "freeze", "model", "augment")


def read_run_metadata(directory: Path) -> dict[str, Any]:
    """Read the `toughen.json` of an output directory, after completing any transaction of a killed command.

    Args:
        directory: The output directory of a command.

    Returns:
        The parsed file, with the keys `format_version`, `kind` and `settings`.

    Raises:
        ToughenError: If the file is missing, damaged, or newer than `FORMAT_VERSION`.
    """
    if (directory / JOURNAL_FILE).exists():
        # A process that holds the lock completes the transaction itself.
        with suppress(Timeout), FileLock(directory / LOCK_FILE, blocking=False):
            replay_journal(directory)
    path = directory / METADATA_FILE
    try:
        metadata: dict[str, Any] = json.loads(path.read_bytes())
        is_newer_format = metadata["format_version"] > FORMAT_VERSION
        dict(metadata["settings"])  # Raises if the settings are not a mapping.
    except FileNotFoundError, NotADirectoryError:
        if (directory / CLASSIFIER_FILE).exists():
            raise ToughenError(f"{path} is missing. Restore it from a copy, or train again with a new --out.") from None
        raise ToughenError(
            f"{directory} is not a toughen run: it has no {METADATA_FILE}. Pass the --out directory of `toughen train`."
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        raise ToughenError(
            f"{path} is damaged ({error}). Restore it from a copy, or delete its directory and train again."
        ) from error
    if is_newer_format:
        raise ToughenError(
            f"{directory} has format version {metadata['format_version']}, and this toughen reads up to "
            f"{FORMAT_VERSION}. Upgrade toughen to open it."
        )
    return metadata


def build_run_metadata(kind: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the content of `toughen.json` for a job of the command `kind` with `settings`."""
    return {"format_version": FORMAT_VERSION, "kind": kind, "settings": settings}


def require_usable_output_directory(directory: Path, kind: str) -> None:
    """Fail early on a directory that no job of this command could write to.

    Args:
        directory: The output directory. It need not exist.
        kind: The name of the command, such as "train".

    Raises:
        ToughenError: If `directory` is a file, or contains unrelated files or the output of another command.
    """
    if directory.exists() and not directory.is_dir():
        raise ToughenError(f"{directory} is a file. Pass a new or empty directory as --out.")
    entry_names = _list_output_entries(directory)
    if not entry_names:
        return
    if not (directory / METADATA_FILE).exists():
        raise ToughenError(
            f"{directory} already contains files ({format_truncated_list(entry_names, 3)}). "
            "Choose a new or empty --out."
        )
    stored_kind = read_run_metadata(directory).get("kind")
    if stored_kind != kind:
        raise ToughenError(f"{directory} contains the output of `toughen {stored_kind}`. Choose another --out.")


@contextmanager
def acquire_output_directory(directory: Path, kind: str, settings: dict[str, Any]) -> Iterator[None]:
    """Lock a directory from one process, for a new job or for resuming the same job.

    Creates the directory and its `toughen.json`, and deletes the temporary files of interrupted writes.

    Args:
        directory: The output directory.
        kind: The name of the command, such as "train".
        settings: The JSON-serializable settings that identify the job.

    Raises:
        ToughenError: If the directory is locked, or contains anything but a job with the same `kind` and `settings`.
    """
    require_usable_output_directory(directory, kind)
    directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(directory / LOCK_FILE, blocking=False))
        except Timeout:
            raise ToughenError(
                f"Another toughen command is writing to {directory}. Wait for it, or choose another --out."
            ) from None
        replay_journal(directory)
        if _list_output_entries(directory):
            _require_same_settings(directory, settings)
        else:
            write_json(directory / METADATA_FILE, build_run_metadata(kind, settings))
        for temporary_path in directory.rglob(PARTIAL_PREFIX + "*"):
            temporary_path.unlink(missing_ok=True)
        yield


def _list_output_entries(directory: Path) -> list[str]:
    """Return the names of all entries but bookkeeping files, so that a job that wrote nothing counts as absent."""
    if not directory.is_dir():
        return []
    ignored_names = (METADATA_FILE, CONFIG_FILE, LOCK_FILE, ".DS_Store")
    names = (entry.name for entry in directory.iterdir())
    return sorted(name for name in names if name not in ignored_names and not name.startswith(PARTIAL_PREFIX))


def _require_same_settings(directory: Path, settings: dict[str, Any]) -> None:
    """Raise if `settings` differ from the stored ones. Keys that an earlier format did not store are not compared."""
    metadata = read_run_metadata(directory)
    stored_settings, format_version = metadata["settings"], metadata["format_version"]
    if format_version == 1:
        stored_settings = {"freeze": False} | stored_settings  # Every network of that format was trained.
    # The round trip converts tuples to lists, as in the stored settings.
    requested_settings = json.loads(json.dumps(settings))
    changed_keys = [key for key, value in requested_settings.items() if stored_settings.get(key, value) != value]
    if not changed_keys:
        return
    if set(changed_keys) & set(_HASH_INPUT_SETTINGS):
        changed_keys = [key for key in changed_keys if key not in (*_HASH_DESCRIPTIONS, "training_images")]
    is_earlier_format = format_version < FORMAT_VERSION
    descriptions = _HASH_DESCRIPTIONS
    if is_earlier_format:
        descriptions = descriptions | {"data": "images that have since changed or that it decoded differently"}
    differences = "; ".join(
        descriptions.get(key, f"{key} {stored_settings.get(key)}, not {requested_settings[key]}")
        for key in changed_keys
    )
    if is_earlier_format and (directory / CLASSIFIER_FILE).exists():
        raise ToughenError(
            f"{directory} contains a finished run, which still works as it is. An earlier toughen (format "
            f"{format_version}) trained it with {differences}. Add --update to keep its settings, or choose another "
            "--out."
        )
    can_update = metadata["kind"] == "train" and any(key in _HASH_DESCRIPTIONS for key in changed_keys)
    action = "Add --update, choose" if can_update else "Choose"
    raise ToughenError(
        f"{directory} contains a job with {differences}. {action} another --out, or delete that directory."
    )
