"""Lookalikes: images that are almost equal although they are separate samples.

The photos of a fixed camera, or of one playing card, are as similar as the frames of a burst. The labels reveal the
difference: where another class is that similar too, similarity is a property of the task and not of one shot.
"""

from collections.abc import Iterator

import numpy as np

from toughen.datasets.image_set import compute_round_robin_order
from toughen.datasets.near_duplicates.linkage import CERTAIN_LINK_HEIGHT, find_components, make_links
from toughen.datasets.near_duplicates.pair_search import PairSearch
from toughen.datasets.near_duplicates.registration import (
    compute_distances,
    compute_static_fractions,
    normalize_appearance,
)

# The maximum distance of the links within a cluster of almost equal images. Aligned faces of two people start at 0.2.
MAX_CLUSTER_DISTANCE = 0.12
# More distant images show one scene if this fraction of them is equal.
MIN_STATIC_FRACTION = 0.4
# With fewer images of a class than this, a cluster is assumed to be a burst.
MIN_LOOKALIKE_COUNT = 4
# A single similar image in another class is more likely misfiled than evidence of a shared scene.
MIN_OTHER_CLASS_COUNT = 2
MAX_NORMALIZED_IMAGES = 512


def iter_lookalike_clusters(
    fingerprints: np.ndarray, labels: np.ndarray, rows: np.ndarray, links: np.ndarray
) -> Iterator[tuple[np.ndarray, int]]:
    """Find the clusters of almost equal images that contain most of a class's images of a scene that classes share.

    Args:
        fingerprints: The fingerprints of N images.
        labels: (N,) class indices.
        rows: The indices of the distinct images, in a deterministic order.
        links: The links between the images.

    Yields:
        A mask (N,) of a cluster's images, and the distinct image count of the smallest class that it mostly contains.
    """
    close_links = links[links["distance"] <= MAX_CLUSTER_DISTANCE]
    is_close = (close_links["distance"] > 0) & (labels[close_links["first"]] == labels[close_links["second"]])
    candidate_rows = rows[np.isin(labels[rows], labels[close_links["first"][is_close]])]
    normalized_links = _link_normalized_images(fingerprints, labels, candidate_rows)
    is_candidate = np.isin(labels, labels[candidate_rows])
    far_links = links[links["distance"] > MAX_CLUSTER_DISTANCE]
    far_links = far_links[is_candidate[far_links["first"]] | is_candidate[far_links["second"]]]
    is_static = compute_static_fractions(fingerprints, far_links["first"], far_links["second"]) >= MIN_STATIC_FRACTION
    clusters = find_components(np.concatenate([close_links, normalized_links]), len(labels))
    scenes = find_components(np.concatenate([close_links, normalized_links, far_links[is_static]]), len(labels))

    class_count = labels.max() + 1
    cluster_class_counts = _count_equal_keys(clusters[rows] * class_count + labels[rows])
    scene_class_counts = _count_equal_keys(scenes[rows] * class_count + labels[rows])
    is_lookalike = (
        (cluster_class_counts >= MIN_LOOKALIKE_COUNT)
        & (2 * cluster_class_counts > scene_class_counts)
        & (_count_equal_keys(scenes[rows]) - scene_class_counts >= MIN_OTHER_CLASS_COUNT)
    )
    lookalike_clusters, counts = clusters[rows[is_lookalike]], cluster_class_counts[is_lookalike]
    for cluster in np.unique(lookalike_clusters):
        yield clusters == cluster, int(counts[lookalike_clusters == cluster].min())


def _link_normalized_images(fingerprints: np.ndarray, labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Link those of a sample of `rows` that are equal except for the position, size and color of their content."""
    links = make_links(rows[:0], rows[:0])
    if len(np.unique(labels[rows])) < 2:
        return links
    rows = rows[compute_round_robin_order(labels[rows], np.arange(len(rows)))[:MAX_NORMALIZED_IMAGES]]
    normalized = normalize_appearance(fingerprints[rows])
    search = PairSearch(normalized, np.arange(len(rows)))
    # The first search finds the nearest neighbors of any class, and the second those of other classes.
    for excluded_groups in np.arange(len(rows)), labels[rows]:
        pairs = search.propose_pairs(excluded_groups)
        distances = compute_distances(normalized, pairs.first, pairs.second)
        links = np.concatenate([links, make_links(rows[pairs.first], rows[pairs.second], distances)])
    return links[links["distance"] <= CERTAIN_LINK_HEIGHT]


def _count_equal_keys(keys: np.ndarray) -> np.ndarray:
    """Return, for each of `keys`, how many of `keys` equal it."""
    _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return counts[inverse]
