"""Parsing of class and split names, and portable directory names for classes."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from toughen.runs.file_names import MANIFEST_FILE, METADATA_FILE

# `predict --sort-into` puts rejected images in this directory, beside a marker that distinguishes it from a class.
UNKNOWN_DIRECTORY, REJECTED_MARKER_FILE = "unknown", ".toughen-rejected"
IGNORED_NAMES = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
# File systems allow 255 bytes per name, and Windows 260 characters per path.
MAX_DIRECTORY_NAME_BYTES = 120
SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "validating", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "tests", "testing", "holdout"), "test"),
}
# Words that do not describe the content of a directory.
STOP_WORDS = (
    *("dataset", "datasets", "data", "set", "sets", "split", "images", "image", "imgs", "img", "photos", "pictures"),
    *("files", "folder", "dir", "samples", "jpg", "jpeg", "png", "v", "meshes", "scans"),
)

# A split word with an optional stop word appended, as in "trainset".
_SPLIT_WORD_PATTERN = re.compile(f"({'|'.join(SPLIT_BY_WORD)})(?:{'|'.join(STOP_WORDS)})?")
# The directories of annotated datasets. CVAT exports YOLO labels in `obj_train_data`.
_ANNOTATION_LEVEL_PATTERN = re.compile(r"labels|masks|annotations?|obj_.+_data", re.IGNORECASE)
_FORBIDDEN_CHARACTER_PATTERN = re.compile(r'[<>:"/\\|?*\x00-\x1f\x7f\ud800-\udfff]|^[. ]|[. ]\Z')
_WINDOWS_DEVICE_PATTERN = re.compile(r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\.|\Z)", re.IGNORECASE)
_RESERVED_NAMES = {name.casefold() for name in (*IGNORED_NAMES, MANIFEST_FILE, METADATA_FILE)}
_INVISIBLE_CHARACTERS = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u202a\u202b\u202c\u2060\ufeff"))


def normalize_class_name(text: str) -> str:
    """Return `text` in NFC form, without invisible characters and with single spaces.

    Names that look the same become equal: macOS decomposes accents, and web pages contain no-break spaces.
    """
    return " ".join(unicodedata.normalize("NFC", text.translate(_INVISIBLE_CHARACTERS)).split()) or text


def parse_split_name(name: str) -> tuple[str | None, tuple[str, ...]]:
    """Find the split that a name mentions: "seg_train2" gives ("train", ("seg",)).

    Args:
        name: A directory name, file stem or table cell.

    Returns:
        "train", "val", "test" or None, and the remaining words that are not stop words.
    """
    words = re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    splits = {SPLIT_BY_WORD[match[1]] for match in map(_SPLIT_WORD_PATTERN.fullmatch, words) if match}
    qualifiers = tuple(word for word in words if word not in STOP_WORDS and not _SPLIT_WORD_PATTERN.fullmatch(word))
    if splits == {"train", "val"}:
        return "train", qualifiers
    if len(splits) == 1:
        return splits.pop(), qualifiers
    return None, qualifiers


def match_split_name(name: str) -> str | None:
    """Return the split if `name` has no other significant word, as in "Training Set" or "test1", else None."""
    split, qualifiers = parse_split_name(name)
    return None if qualifiers else split


def is_generic_name(name: str) -> bool:
    """Return whether `name` consists of stop words only, such as "images" or "data_v2"."""
    return bool(re.search(r"[a-zA-Z]{3}", name)) and parse_split_name(name) == (None, ())


def is_container_name(name: str) -> bool:
    """Return whether a directory called `name` is a structural level, such as "images", "labels" or "val"."""
    return bool(is_generic_name(name) or match_split_name(name) or _ANNOTATION_LEVEL_PATTERN.fullmatch(name))


def make_directory_names(classes: Sequence[str]) -> list[str]:
    """Map class names to directory names that are valid, visible and distinct on Linux, macOS and Windows.

    A portable name is unchanged. Any other gets a hash of the class name as a suffix, so that the suffix does not
    depend on the other classes.

    Args:
        classes: The class names.

    Returns:
        One directory name per item of `classes`.
    """
    folded_counts = Counter(map(_fold_name, set(classes)))
    portable_names = {name for name in classes if name == _sanitize_name(name) and folded_counts[_fold_name(name)] == 1}
    used_names = set(map(_fold_name, portable_names))
    directory_by_class = {name: name for name in portable_names}
    for name in sorted(set(classes) - portable_names):
        directory_name = f"{_sanitize_name(name)}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}"
        while _fold_name(directory_name) in used_names:
            directory_name += "_"
        used_names.add(_fold_name(directory_name))
        directory_by_class[name] = directory_name
    return [directory_by_class[name] for name in classes]


def _sanitize_name(name: str) -> str:
    name = _FORBIDDEN_CHARACTER_PATTERN.sub("_", name).encode()[:MAX_DIRECTORY_NAME_BYTES].decode(errors="ignore")
    if not name or _WINDOWS_DEVICE_PATTERN.match(name) or name.casefold() in _RESERVED_NAMES:
        return f"_{name}"
    return name


def _fold_name(name: str) -> str:
    """Return a comparison key. Windows compares names in upper case, and macOS case-folded and decomposed."""
    return unicodedata.normalize("NFD", normalize_class_name(name).upper().casefold())
