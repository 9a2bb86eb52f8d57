"""Classification of a dataset's directories as splits, classes or wrappers.

A wrapper is a directory level between a split and its classes, as left by unpacking an archive.
"""

import re
from dataclasses import dataclass, field, replace

from toughen.core.errors import ToughenError, format_truncated_list
from toughen.datasets.names import is_generic_name, match_split_name, parse_split_name
from toughen.datasets.scanning import DirectoryTree
from toughen.imaging.formats import is_mesh_path

# Next to class directories, a flat directory with one of these names is a class and not a split.
AMBIGUOUS_SPLIT_NAMES = ("valid", "dev", "eval", "evaluation")
UNLABELED_NAMES = ("unknown", "unlabeled", "unlabelled")


@dataclass
class DirectoryLayout:
    """The role of each directory of a dataset.

    Attributes:
        splits: The directories of each split. Each contains class directories or, if it is flat, unlabeled images.
        excluded: The directories that are neither a split nor a class.
    """

    splits: dict[str, list[DirectoryTree]] = field(default_factory=dict)
    excluded: list[DirectoryTree] = field(default_factory=list)


def find_layout(root: DirectoryTree, expect_multiple_classes: bool) -> DirectoryLayout:
    """Assign the directories of a dataset to splits.

    Args:
        root: The scanned dataset directory.
        expect_multiple_classes: Treat the only subdirectory of `root` as a wrapper, if it could also be a class.

    Returns:
        The layout. Classes outside any split directory belong to "train".

    Raises:
        ToughenError: Differently named directories match the same split.
    """
    layout = DirectoryLayout()
    _add_split(layout, root, "train", expect_multiple_classes, is_root=True)
    return layout


def is_flat(directory: DirectoryTree) -> bool:
    """Return whether more than half of the files under `directory` are directly in it."""
    return 2 * len(directory.files) > directory.count_files()


def _add_split(
    layout: DirectoryLayout, directory: DirectoryTree, split: str, expect_multiple_classes: bool, is_root: bool
) -> None:
    """Add `directory` to `layout` as `split`, and its nested split directories as their own splits."""
    nested_splits = _find_root_splits(directory) if is_root else _find_nested_splits(directory)
    remainder = replace(
        directory, subdirectories=[child for child in directory.subdirectories if child not in nested_splits]
    )
    if "train" in nested_splits.values() and (is_root or split == "train"):
        layout.excluded += remainder.subdirectories
    elif remainder.subdirectories or not nested_splits or (remainder.files and is_root):
        class_names: set[str] = set()
        for split_directory in (*layout.splits.get("train", []), *nested_splits):
            class_names |= split_directory.get_subdirectory_names()
        if _is_wrapper(remainder, class_names, expect_multiple_classes and split == "train"):
            _add_split(layout, remainder.subdirectories[0], split, expect_multiple_classes, is_root)
        elif is_root and (tree_by_split := _find_splits_inside_classes(remainder)):
            for name, tree in tree_by_split.items():
                layout.splits.setdefault(name, []).append(tree)
        else:
            # Some archives contain all of their classes a second time, in a sibling directory.
            copies = [
                child
                for child in remainder.subdirectories
                if _has_sibling_names(child, remainder) and len(child.subdirectories) > 1
            ]
            # Numbered classes with numbered session directories match that pattern too, and are not copies.
            if len(copies) == 1 and not copies[0].name.isdigit():
                layout.excluded += copies
                remainder.subdirectories.remove(copies[0])
            layout.splits.setdefault(split, []).append(remainder)
    # The train split is added first, because its class names distinguish wrappers from classes in the other splits.
    for child, name in sorted(nested_splits.items(), key=lambda item: item[1] != "train"):
        _add_split(layout, child, name, expect_multiple_classes, is_root=False)


def _find_root_splits(root: DirectoryTree) -> dict[DirectoryTree, str]:
    """Return the split name of each subdirectory of `root` that is a split."""
    candidates: dict[DirectoryTree, tuple[str, tuple[str, ...]]] = {}
    for child in root.subdirectories:
        split, qualifiers = parse_split_name(child.name)
        if split:
            candidates[child] = split, qualifiers
    non_candidate_count = len(root.subdirectories) - len(candidates)

    def is_split(candidate: DirectoryTree) -> bool:
        split, qualifiers = candidates[candidate]
        # "bullet_train" and "test_tube" are classes. "seg_train" has a "seg_test", or another split's classes.
        peers = [peer for peer, (peer_split, _) in candidates.items() if peer_split != split]
        has_counterpart = any(candidates[peer][1] == qualifiers for peer in peers)
        is_paired = has_counterpart and (non_candidate_count < 2 or bool(candidate.subdirectories))
        shares_classes = any(_get_class_names(candidate) & _get_class_names(peer) for peer in peers)
        return not qualifiers or is_paired or shares_classes or _has_sibling_names(candidate, root)

    splits = {child: split for child, (split, _) in candidates.items() if is_split(child)}
    class_count = len(root.subdirectories) - len(splits)
    evaluation_directories = [child for child, split in splits.items() if split != "train"]
    for child in [child for child, split in splits.items() if split == "train"]:
        is_evaluated_class = any(child.name.casefold() in _get_class_names(peer) for peer in evaluation_directories)
        may_be_class = class_count > 0 and (not evaluation_directories or class_count > 1 or is_evaluated_class)
        # Next to "car" and "bus", "train" is a class.
        if may_be_class and _has_no_class_directories(child):
            del splits[child]
    if "train" not in splits.values():
        splits = {
            child: split
            for child, split in splits.items()
            if not (child.name.lower() in AMBIGUOUS_SPLIT_NAMES and is_flat(child))
        }
    return _resolve_competing_splits(root, splits)


def _resolve_competing_splits(root: DirectoryTree, splits: dict[DirectoryTree, str]) -> dict[DirectoryTree, str]:
    """Filter `splits`: test1 and test2 form one split, but train_masks next to train is not part of it."""
    if "train" not in splits.values():
        return splits
    selected: set[DirectoryTree] = set()
    for split in set(splits.values()):
        candidates = [child for child, name in splits.items() if name == split]
        candidates = [child for child in candidates if not is_flat(_unwrap(child))] or candidates
        candidates = [child for child in candidates if match_split_name(child.name)] or candidates
        if len({parse_split_name(child.name)[1] for child in candidates}) > 1:
            names = format_truncated_list([child.name for child in candidates])
            raise ToughenError(f"Expected one {split} split in {root.path}, got {names}. Rename one to `{split}`.")
        selected.update(candidates)
    return {child: split for child, split in splits.items() if child in selected}


def _find_nested_splits(directory: DirectoryTree) -> dict[DirectoryTree, str]:
    """Find splits inside a split, as in train/val/cat next to train/cat, or data_train/{train,val}/cat."""
    splits = {}
    for child in directory.subdirectories:
        split = match_split_name(child.name)
        if split and not is_flat(child):
            splits[child] = split
    if len(splits) == len(directory.subdirectories) > 1:
        return splits
    return {
        child: split for child, split in splits.items() if split != "train" and _has_sibling_names(child, directory)
    }


def _find_splits_inside_classes(directory: DirectoryTree) -> dict[str, DirectoryTree]:
    """Regroup a layout such as cat/train and cat/test by split. Return {} for any other layout."""
    classes_by_split: dict[str, list[DirectoryTree]] = {}
    for class_directory in directory.subdirectories:
        if class_directory.files:
            return {}
        for child in class_directory.subdirectories:
            split = match_split_name(child.name)
            if split is None:
                return {}
            classes_by_split.setdefault(split, []).append(replace(child, name=class_directory.name))
    if "train" not in classes_by_split or len(classes_by_split) < 2:
        return {}
    return {
        split: replace(directory, files=[], subdirectories=classes_by_split[split])
        for split in sorted(classes_by_split)
    }


def _is_wrapper(directory: DirectoryTree, class_names: set[str], expect_multiple_classes: bool) -> bool:
    """Return whether `directory` has a single subdirectory, which is an extra level and not a class."""
    has_meshes = any(is_mesh_path(path) for path in directory.files)
    if len(directory.subdirectories) != 1 or is_flat(directory) or has_meshes:
        return False
    child = directory.subdirectories[0]
    child_name = child.name.casefold()
    if child_name in class_names:
        return False
    if is_generic_name(child_name) or (class_names and child_name in UNLABELED_NAMES):
        return True
    repeats_name_or_split = child_name == directory.name.casefold() or _contains_split_word(child_name)
    if is_flat(child):
        return _contains_split_word(directory.name) and repeats_name_or_split
    if repeats_name_or_split or _get_class_names(child) & class_names:
        return True
    if any(_contains_split_word(nested.name) and not is_flat(nested) for nested in _unwrap(child).subdirectories):
        return True
    return expect_multiple_classes and not _has_no_class_directories(child)


def _contains_split_word(name: str) -> bool:
    return parse_split_name(name)[0] is not None


def _unwrap(directory: DirectoryTree) -> DirectoryTree:
    """Descend through the levels that contain only one subdirectory, which is not a leaf."""
    while len(directory.subdirectories) == 1 and not directory.files and directory.subdirectories[0].subdirectories:
        directory = directory.subdirectories[0]
    return directory


def _get_class_names(directory: DirectoryTree) -> set[str]:
    return _unwrap(directory).get_subdirectory_names()


def _has_sibling_names(directory: DirectoryTree, parent: DirectoryTree) -> bool:
    """Return whether most subdirectories of `directory` have the names of its siblings in `parent`."""
    class_names = _get_class_names(directory)
    sibling_names = parent.get_subdirectory_names() - {directory.name.casefold()}
    return not is_flat(directory) and 2 * len(class_names & sibling_names) > len(class_names)


def _has_no_class_directories(directory: DirectoryTree) -> bool:
    """Return whether `directory` is flat or divided by year, as image libraries store the images of one class."""
    return is_flat(directory) or all(re.match(r"(19|20)\d\d(\D|$)", child.name) for child in directory.subdirectories)
