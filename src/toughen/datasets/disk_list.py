"""A disk-backed list for decoded images and fitted subjects, so that a dataset can exceed memory."""

import os
import pickle
import tempfile
import threading
import weakref
from array import array
from contextlib import suppress
from multiprocessing import context, reduction
from typing import IO, Any

from toughen.core.atomic_files import create_scratch_directory


class DiskList[T]:
    """An append-only list of pickled items in an anonymous temporary file.

    The file is deleted when the process exits, so it is never stale and leaves no image on disk. Forked and spawned
    processes can read the list. Only the process that created it may append.
    """

    def __init__(self) -> None:
        self._attach_file(tempfile.TemporaryFile(dir=create_scratch_directory()), array("q", [0]))  # noqa: SIM115

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def append(self, item: T) -> None:
        """Append a picklable `item`, or raise an OSError that names the scratch directory if the write fails."""
        record = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
        with self._lock:
            try:
                self._file.seek(self._offsets[-1])
                self._file.write(record)
                self._file.flush()
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(create_scratch_directory())) from error
            self._offsets.append(self._offsets[-1] + len(record))

    def __getitem__(self, index: int) -> T:
        offset, length = self._offsets[index], self._offsets[index + 1] - self._offsets[index]
        if hasattr(os, "pread"):
            # Processes that share a file descriptor also share its position, which pread does not use.
            record = os.pread(self._file.fileno(), length, offset)
        else:
            with self._lock:
                self._file.seek(offset)
                record = self._file.read(length)
        item: T = pickle.loads(record)
        return item

    def __reduce__(self) -> tuple[Any, ...]:
        """Pass the file descriptor to a process being spawned, where supported. Otherwise pickle the items."""
        if context.get_spawning_popen() and hasattr(os, "pread"):
            return _restore_from_descriptor, (reduction.DupFd(self._file.fileno()), self._offsets)
        return DiskList, (), None, (self[index] for index in range(len(self)))

    def _attach_file(self, file: IO[bytes], offsets: array[int]) -> None:
        self._file, self._offsets, self._lock = file, offsets, threading.Lock()
        weakref.finalize(self, _close_file, file)


def _restore_from_descriptor(descriptor: Any, offsets: array[int]) -> DiskList[Any]:
    disk_list: DiskList[Any] = DiskList.__new__(DiskList)
    disk_list._attach_file(os.fdopen(descriptor.detach(), "rb"), offsets)
    return disk_list


def _close_file(file: IO[bytes]) -> None:
    with suppress(OSError):  # On a full disk the final flush also fails, and its data is no longer needed.
        file.close()
