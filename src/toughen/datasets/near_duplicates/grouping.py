"""Groups of near-duplicate images, which a split must not divide."""

from collections.abc import Hashable, Iterable
from itertools import combinations
from typing import NamedTuple

import numpy as np

from toughen.datasets.image_set import ImageSet, compute_digest
from toughen.datasets.near_duplicates.fingerprints import FINGERPRINT_LENGTH, encode_fingerprints
from toughen.datasets.near_duplicates.linkage import (
    CERTAIN_LINK_HEIGHT,
    MAX_GROUP_HEIGHT,
    MIN_GAP_RATIO,
    cut_dendrogram,
    find_components,
    make_links,
)
from toughen.datasets.near_duplicates.lookalikes import MIN_LOOKALIKE_COUNT, iter_lookalike_clusters
from toughen.datasets.near_duplicates.pair_search import PairSearch
from toughen.datasets.near_duplicates.provenance import find_origins
from toughen.datasets.near_duplicates.registration import (
    are_copies,
    compute_background_fraction,
    compute_distances,
    compute_wide_distances,
)
from toughen.imaging.video import parse_frame_path

TREE_COUNT = 8
# Two images must be this many times closer if they have different labels, or are known to have different sources.
MISMATCH_PENALTY = 3
# The maximum link height in a group that contains the majority of a class.
MAX_DOMINANT_GROUP_HEIGHT = 0.15
# With fewer images of a class than this, a group is too small to distinguish similar images from a burst.
MIN_CHAIN_SIZE = 8
CHAIN_SAMPLE_COUNT = 64
# The wide search takes about 0.3 ms for a pair.
MAX_WIDE_PAIRS = 3000
# The maximum ratio of a wide link's distance to the nearest-neighbor distance of one of its two images.
MAX_WIDE_RATIO = 3
# The distances between lookalikes are mostly noise, so a burst among them needs a larger gap.
LOOKALIKE_GAP_RATIO = 4
UNKNOWN_LABEL = -1


class FingerprintSet(NamedTuple):
    """What `find_duplicates` needs of N images.

    Attributes:
        fingerprints: uint8 (N, FINGERPRINT_LENGTH).
        labels: (N,) class indices, or UNKNOWN_LABEL.
        is_lookalike: (N,) booleans from `find_groups`.
    """

    fingerprints: np.ndarray
    labels: np.ndarray
    is_lookalike: np.ndarray


def compute_fingerprints(images: ImageSet) -> np.ndarray:
    """Return the uint8 (N, FINGERPRINT_LENGTH) fingerprints of `images`."""
    fingerprints, start = np.empty((len(images), FINGERPRINT_LENGTH), np.uint8), 0
    for batch in images.iter_batches():
        fingerprints[start : start + len(batch)] = encode_fingerprints(batch)
        start += len(batch)
    return fingerprints


def find_groups(images: ImageSet, fingerprints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Group near-duplicates, and images that were synthesized or rendered from one source.

    Args:
        images: The N images.
        fingerprints: Their fingerprints.

    Returns:
        int64 (N,) group indices, consecutive from 0, and a mask (N,) of the lookalikes. Neither the partition nor the
        mask depends on the order of the images.
    """
    digests, labels, is_real = _compute_digests(fingerprints), images.entries["label"], images.entries["is_real"]
    paths = [images.get_path(index) for index in range(len(images))]
    origins = find_origins(paths)
    source_by_index = {index: origin.source for index, origin in origins.items()}
    source_by_index |= {index: paths[index] for index in np.flatnonzero(~is_real).tolist()}
    links = np.concatenate([_link_equal_keys(source_by_index.items()), _link_equal_keys(enumerate(digests.tolist()))])

    # A mix of two images resembles both, so matching it by appearance would chain its entire class into one group.
    is_searchable = is_real.copy()
    is_searchable[[index for index, origin in origins.items() if origin.is_mixed]] = False
    has_source = np.isin(np.arange(len(images)), list(source_by_index))
    # One row per distinct fingerprint, in an order that does not depend on the input order.
    rows = np.lexsort((has_source, labels, digests))
    rows = rows[is_searchable[rows]]
    rows = rows[np.unique(digests[rows], return_index=True)[1]]

    groups = cut_dendrogram(links, len(images))
    is_lookalike = np.zeros(len(images), bool)
    if len(rows) > 1:
        exact_links = links
        search = PairSearch(fingerprints, rows, labels[rows])
        for _ in range(TREE_COUNT):
            pairs = search.propose_pairs(groups[rows])
            first, second = rows[pairs.first], rows[pairs.second]
            if len(first) == 0:
                continue
            is_mismatch = (labels[first] != labels[second]) | (has_source[first] & has_source[second])
            distances = compute_distances(fingerprints, first, second, pairs.is_mirrored)
            new_links = make_links(first, second, distances, np.where(is_mismatch, MISMATCH_PENALTY, 1))
            links = np.concatenate([links, new_links])
            groups = cut_dendrogram(links, len(images))
            search.raise_thresholds(pairs, groups[first] != groups[second])
        # These steps compare a group with the size of its class, to which a video adds one file.
        file_rows = _select_one_frame_per_video(rows, paths)
        groups = _split_dominant_groups(groups, links, labels, fingerprints, file_rows)
        groups = _merge_by_wide_search(groups, links, labels, fingerprints, file_rows[~has_source[file_rows]])
        for is_member, class_size in iter_lookalike_clusters(fingerprints, labels, rows, links):
            max_size = max(MIN_LOOKALIKE_COUNT - 1, class_size / 2)
            groups[is_member] = _regroup_members(links, is_member, max_size, LOOKALIKE_GAP_RATIO) + len(groups)
            is_lookalike |= is_member
        first, second = links["first"], links["second"]
        is_copy = (groups[first] == groups[second]) & (labels[first] != labels[second]) & ~is_lookalike[first]
        is_copy[is_copy] = are_copies(fingerprints[first[is_copy]], fingerprints[second[is_copy]])
        groups = _split_by_class(groups, labels, np.concatenate([exact_links, links[is_copy]]))
    groups = _merge_video_frames(groups, paths, labels)
    return np.unique(groups, return_inverse=True)[1].astype(np.int64), is_lookalike


def find_duplicates(queries: FingerprintSet, references: FingerprintSet) -> np.ndarray:
    """Match images to their near-duplicates in another set.

    A lookalike matches only an exact copy. An image that resembles one of another class matches only a copy.

    Args:
        queries: The N images to look up.
        references: The images to search, whose labels index the same classes.

    Returns:
        int64 (N,): an index into `references`, or -1 where there is no near-duplicate.
    """
    query_count = len(queries.fingerprints)
    if query_count == 0 or len(references.fingerprints) == 0:
        return np.full(query_count, -1, np.int64)
    combined = np.concatenate([queries.fingerprints, references.fingerprints])
    is_reference, digests = np.arange(len(combined)) >= query_count, _compute_digests(combined).tolist()
    reference_by_digest = {digest: index for index, digest in enumerate(digests[query_count:])}
    matches = np.array([reference_by_digest.get(digest, -1) for digest in digests[:query_count]], np.int64)
    is_exact, max_distance = matches >= 0, MAX_GROUP_HEIGHT / MISMATCH_PENALTY
    nearest_distances, nearest_distinct_distances = np.full((2, query_count), np.inf)
    resembles_other_class = np.zeros(query_count, bool)
    search = PairSearch(combined, np.arange(len(combined)))
    for _ in range(TREE_COUNT):
        pairs = search.propose_pairs(is_reference)
        search.raise_thresholds(pairs, pairs.similarity > 0)
        first, second = np.minimum(pairs.first, pairs.second), np.maximum(pairs.first, pairs.second)
        first, second = first[~is_exact[first]], second[~is_exact[first]]
        distances = compute_distances(combined, first, second)
        is_distinct = distances > max_distance
        np.minimum.at(nearest_distances, first, distances)
        np.minimum.at(nearest_distinct_distances, first[is_distinct], distances[is_distinct])
        is_nearest = distances == nearest_distances[first]
        matches[first[is_nearest]] = second[is_nearest] - query_count
        reference_labels = references.labels[second - query_count]
        is_other_class = (reference_labels != queries.labels[first]) & (reference_labels != UNKNOWN_LABEL)
        resembles_other_class[first[is_other_class & ~is_distinct]] = True
    # A match needs the same separation as a link between two classes.
    has_gap = nearest_distinct_distances >= MISMATCH_PENALTY * MIN_GAP_RATIO * nearest_distances
    is_match = (nearest_distances <= CERTAIN_LINK_HEIGHT) | ((nearest_distances <= max_distance) & has_gap)
    is_match &= ~queries.is_lookalike & ~references.is_lookalike[matches]
    must_be_copy = is_match & resembles_other_class
    is_match[must_be_copy] = are_copies(
        queries.fingerprints[must_be_copy], references.fingerprints[matches[must_be_copy]]
    )
    return np.where(is_exact | is_match, matches, -1)


def _compute_digests(fingerprints: np.ndarray) -> np.ndarray:
    return np.fromiter(map(compute_digest, fingerprints), np.uint64, len(fingerprints))


def _select_one_frame_per_video(rows: np.ndarray, paths: list[str]) -> np.ndarray:
    """Return `rows`, indices into `paths`, in their order but with only the first of each video's frames."""
    row_by_file: dict[str | int, int] = {}
    for row in rows.tolist():
        frame = parse_frame_path(paths[row])
        row_by_file.setdefault(frame[0] if frame else row, row)
    return np.fromiter(row_by_file.values(), rows.dtype)


def _merge_video_frames(groups: np.ndarray, paths: list[str], labels: np.ndarray) -> np.ndarray:
    """Merge the groups that have frames of one video and one class, however much the frames differ."""
    keys = [(index, (frame[0], labels[index])) for index, frame in enumerate(map(parse_frame_path, paths)) if frame]
    if not keys:
        return groups
    links = np.concatenate([_link_equal_keys(keys), _link_equal_keys(enumerate(groups.tolist()))])
    return cut_dendrogram(links, len(groups))


def _link_equal_keys(indexed_keys: Iterable[tuple[int, Hashable]]) -> np.ndarray:
    """Link each index to the first index with the same key, at distance 0."""
    first_index_by_key: dict[Hashable, int] = {}
    pairs = []
    for index, key in indexed_keys:
        first_index = first_index_by_key.setdefault(key, index)
        if first_index != index:
            pairs.append((index, first_index))
    return make_links(*np.array(pairs, np.int64).reshape(-1, 2).T)


def _split_dominant_groups(
    groups: np.ndarray, links: np.ndarray, labels: np.ndarray, fingerprints: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """Cut the groups that contain most of a class again, so that a class of similar images is not one group.

    `rows` are the indices of the distinct images, in a deterministic order.
    """
    is_dominant = np.isin(groups, list(_find_dominant_groups(groups[rows], labels[rows], min_count=2)))
    is_internal = is_dominant[links["first"]] & (groups[links["first"]] == groups[links["second"]])
    links = links[is_internal & (links["height"] <= MAX_DOMINANT_GROUP_HEIGHT)]
    groups = np.where(is_dominant, cut_dendrogram(links, len(groups)), groups)

    for group, class_counts in _find_dominant_groups(groups[rows], labels[rows], MIN_CHAIN_SIZE).items():
        is_member = groups == group
        if _is_chain_of_shapes(fingerprints, rows[is_member[rows]][:CHAIN_SAMPLE_COUNT]):
            groups[is_member] = _regroup_members(links, is_member, class_counts.min() / 2, MIN_GAP_RATIO)
    return groups


def _regroup_members(links: np.ndarray, is_member: np.ndarray, max_size: float, min_gap_ratio: float) -> np.ndarray:
    """Return new groups for the images in the mask `is_member`, in which no distance above 0 is a certain link."""
    member_links = links[is_member[links["first"]] & is_member[links["second"]]]
    groups = cut_dendrogram(member_links, len(is_member), 0, max_size, min_gap_ratio)
    return groups[is_member]


def _merge_by_wide_search(
    groups: np.ndarray,
    links: np.ndarray,
    labels: np.ndarray,
    fingerprints: np.ndarray,
    rows: np.ndarray,
) -> np.ndarray:
    """Merge the groups of bursts that moved too far for `PairSearch`, by comparing all `rows` of each class.

    In a small data set one missed burst is enough to lower the threshold, which is near the highest held-out score.
    """
    if len(rows) < 2:
        return groups
    representatives = rows[np.sort(np.unique(groups[rows], return_index=True)[1])]
    for candidates in rows, representatives:
        class_sizes = np.bincount(labels[candidates])
        if (class_sizes * (class_sizes - 1) // 2).sum() <= MAX_WIDE_PAIRS:
            break
    else:
        return groups
    pairs = [
        (first, second)
        for label in np.flatnonzero(class_sizes > 1)
        for first, second in combinations(candidates[labels[candidates] == label].tolist(), 2)
    ]
    if not pairs:
        return groups
    first, second = np.array(pairs).T
    distances, nearest_distances = compute_wide_distances(fingerprints, first, second), np.ones(len(groups))
    np.minimum.at(nearest_distances, np.concatenate([first, second]), np.tile(distances, 2))
    # Two bursts of a periodic texture can be aligned too, but far less well than the frames of each.
    max_distances = MAX_WIDE_RATIO * np.maximum(nearest_distances[first], nearest_distances[second])
    is_plausible = distances <= np.maximum(max_distances, CERTAIN_LINK_HEIGHT)
    wide_links = make_links(first, second, distances, np.where(is_plausible, 1, np.inf))
    wide_groups = cut_dendrogram(np.concatenate([links, wide_links]), len(groups))
    # A wide motion aligns any two images of one plain shape, so most of a class does not become a group in this way.
    is_dominant = np.isin(wide_groups, list(_find_dominant_groups(wide_groups[rows], labels[rows], min_count=2)))
    indices = np.flatnonzero(~is_dominant)
    group_links = [_link_equal_keys(enumerate(groups.tolist())), make_links(indices, wide_groups[indices])]
    return find_components(np.concatenate(group_links), len(groups))


def _split_by_class(groups: np.ndarray, labels: np.ndarray, copy_links: np.ndarray) -> np.ndarray:
    """Split `groups` so that images of different classes stay together only through `copy_links`."""
    class_links = _link_equal_keys(enumerate(zip(groups.tolist(), labels.tolist(), strict=True)))
    return find_components(np.concatenate([class_links, copy_links]), len(groups))


def _find_dominant_groups(groups: np.ndarray, labels: np.ndarray, min_count: int) -> dict[int, np.ndarray]:
    """Map each group with more than half, and at least `min_count`, of a class to its count of each such class."""
    class_sizes = np.bincount(labels)
    pair_keys, counts = np.unique(groups * len(class_sizes) + labels, return_counts=True)
    pair_groups, pair_labels = np.divmod(pair_keys, len(class_sizes))
    is_majority = (2 * counts > class_sizes[pair_labels]) & (counts >= min_count)
    pair_groups, counts = pair_groups[is_majority], counts[is_majority]
    return {group: counts[pair_groups == group] for group in np.unique(pair_groups).tolist()}


def _is_chain_of_shapes(fingerprints: np.ndarray, indices: np.ndarray) -> bool:
    """Return whether the images at `indices` are shapes on a uniform background, many linked only transitively.

    Video frames are also linked transitively, but their textured background shows that they are one shot.
    """
    if compute_background_fraction(fingerprints[indices]) < 0.5:
        return False
    distances = compute_distances(fingerprints, indices, np.roll(indices, 1))
    return bool(np.mean(distances > MAX_GROUP_HEIGHT) > 0.25)
