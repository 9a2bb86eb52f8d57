"""Recognition of a directory with one file per class, in which each file's stem is its class name."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from toughen.datasets.names import normalize_class_name
from toughen.datasets.scanning import Sample

# More files than this with one prefix and a number are the images of one class, unless they have product codes.
MAX_NUMBERED_CLASSES = 50
# The names that cameras, phones, browsers and scripts generate.
_GENERATED_NAME_PATTERN = re.compile(
    r"[\W_]*(img|mvimg|dsc[nf]?|pxl|p(?=\d{7})|gopr|dji|vid|mov|mvi|pict?|picture|images?|photo|video|frame|scan"
    r"|screen ?(shot|recording)|whatsapp (image|video)|download|untitled|unnamed|ilsvrc)([\W_]*e?\d.*)?"
    r"|.*((19|20)\d\d-?[01]\d-?[0-3]\d[\W_t]+(at )?\d|(?=[\d-]*[a-f])(?=[a-f-]*\d)[\da-f]{8}[\da-f-]{2,}\b).*",
    re.IGNORECASE,
)
_NUMBERED_NAME_PATTERN = re.compile(r"(?P<prefix>.*?)(?P<separator>[\W_]*)(?P<number>[0-9]{1,20})\)?", re.DOTALL)
_PRODUCT_PREFIXES = ("sku", "part", "item", "product", "article", "art", "ref", "plu", "upc", "ean", "isbn", "pn")


def make_sample_from_stem(path: str) -> Sample:
    """Return the sample at `path` whose class is the file's stem."""
    return Sample(path, normalize_class_name(Path(path).stem))


def list_file_name_samples(paths: Sequence[str], directory_name: str) -> list[Sample]:
    """Take each file as a class, if the file names are class names.

    Args:
        paths: The files directly in one directory.
        directory_name: The name of that directory.

    Returns:
        The samples, without a minority of files that have generated names such as "IMG_0042". The list is empty if
        there are fewer than two classes, or if some names count the images of one class, as "cat.1" and "cat.2" do.
    """
    samples = [make_sample_from_stem(path) for path in paths]
    named_samples = [sample for sample in samples if not _GENERATED_NAME_PATTERN.fullmatch(sample.class_name)]
    names = {sample.class_name for sample in named_samples}
    if len(names) < 2 or 2 * len(named_samples) <= len(samples) or _find_series_prefixes(names, directory_name):
        return []
    return named_samples


def find_repeated_prefixes(paths: Sequence[str]) -> list[str]:
    """Return the prefixes that several of the file names in `paths` share before a number, as hints at classes."""
    counts: dict[str, int] = defaultdict(int)
    for stem in (Path(path).stem for path in paths):
        if not _GENERATED_NAME_PATTERN.fullmatch(stem):
            counts[re.sub(r"[\W_]*\d.*", "", stem)] += 1
    return [prefix for prefix, count in counts.items() if prefix and count > 1]


def _find_series_prefixes(names: set[str], directory_name: str) -> list[str]:
    """Return the prefixes after which a number is a counter, and not part of a name as in "iPhone 15"."""
    matches_by_prefix = defaultdict(list)
    for name in names:
        if match := _NUMBERED_NAME_PATTERN.fullmatch(name):
            matches_by_prefix[match["prefix"]].append(match)
    prefixes = []
    for prefix, matches in matches_by_prefix.items():
        numbers = [match["number"] for match in matches]
        if prefix.lower() in _PRODUCT_PREFIXES or all(map(_is_barcode, numbers)):
            continue
        # "Alice (2)" and "Alice_2" beside "Alice" are more images of Alice. "Rocky 2" beside "Rocky" is a sequel.
        has_copy_suffix = prefix in names and any(match["separator"].strip() for match in matches)
        is_counter = min(map(int, numbers)) <= 1 or any(number.startswith("0") for number in numbers)
        is_long_id = not prefix and max(map(len, numbers)) >= 8
        is_directory_name = prefix.casefold() == directory_name.casefold()
        is_series = is_counter or is_long_id or is_directory_name or len(numbers) > MAX_NUMBERED_CLASSES
        if has_copy_suffix or (len(numbers) > 1 and is_series):
            prefixes.append(prefix)
    return prefixes


def _is_barcode(digits: str) -> bool:
    """Return whether `digits` is an EAN, UPC or ISBN-13 with a valid check digit."""
    checksum = sum(int(digit) * (3 if index % 2 else 1) for index, digit in enumerate(reversed(digits)))
    return len(digits) in (8, 12, 13, 14) and checksum % 10 == 0
