"""Copying images into one directory per predicted class, and one for unknown images."""

import os
from collections import Counter
from pathlib import Path

from toughen.core.progress import logger, track_progress
from toughen.datasets.names import REJECTED_MARKER_FILE, UNKNOWN_DIRECTORY, make_directory_names
from toughen.inference.file_copies import FileCopier
from toughen.inference.prediction import Row


class ClassSorter:
    """Copies images by class. It never moves, changes or overwrites a file, and a rerun copies only missing files.

    Args:
        output_directory: The parent of the class directories.
        classes: The run's class names.

    Raises:
        ToughenError: If a file exists where one of the directories is needed.
    """

    def __init__(self, output_directory: Path, classes: list[str]) -> None:
        # With two spellings of "unknown" in the list, a class of that name in any case gets a distinct directory.
        names = make_directory_names([*classes, UNKNOWN_DIRECTORY, UNKNOWN_DIRECTORY.upper()])
        self._output_directory = output_directory
        self._directory_name_by_class = dict(zip(classes, names, strict=False))
        directory_names = [*self._directory_name_by_class.values(), UNKNOWN_DIRECTORY]
        self.copier = FileCopier("--sort-into", output_directory, directory_names)

    def copy_files(self, rows: list[Row]) -> None:
        """Copy the file of each of `rows`. An image with several rows is copied once per distinct directory."""
        jobs = dict.fromkeys((os.path.abspath(row["path"]), self._get_directory_name(row)) for row in rows)
        self.copier.delete_partial_copies()
        for source, directory_name in track_progress(jobs, "Sorting", len(jobs)):
            if directory_name == UNKNOWN_DIRECTORY:
                self._output_directory.mkdir(parents=True, exist_ok=True)
                (self._output_directory / REJECTED_MARKER_FILE).touch()
            self.copier.copy_file(source, Path(directory_name, Path(source).name))
        counts = Counter(directory_name for _, directory_name in jobs)
        logger.info(
            f"Sorted {counts.total():,} copies into {self._output_directory}, "
            f"{counts[UNKNOWN_DIRECTORY]:,} of them into {UNKNOWN_DIRECTORY}."
        )

    def _get_directory_name(self, row: Row) -> str:
        if row["unknown"] or row["label"] is None:
            return UNKNOWN_DIRECTORY
        return self._directory_name_by_class[row["label"]]
