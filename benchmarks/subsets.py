"""Subsets of a dataset, as directories of symbolic links."""

from pathlib import Path

ALL = slice(None)


def link_classes(source: Path, target: Path, classes: slice | list[int] = ALL, images: slice = ALL) -> Path:
    """Link the selected `images` of the selected `classes` from `source` into `target`, and return `target`.

    Both selections index the entries in the order of their names.
    """
    class_directories = sorted(source.resolve().iterdir())
    if isinstance(classes, slice):
        selected_directories = class_directories[classes]
    else:
        selected_directories = [class_directories[index] for index in classes]
    for class_directory in selected_directories:
        (target / class_directory.name).mkdir(parents=True, exist_ok=True)
        for image_path in sorted(class_directory.iterdir())[images]:
            link_path = target / class_directory.name / image_path.name
            if not link_path.exists():
                link_path.symlink_to(image_path)
    return target
