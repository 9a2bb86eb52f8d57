"""Single-linkage clustering, cut where a cluster is well separated from all other images.

No fixed distance threshold works: two views of one shop shelf are further apart than two people's handwritten zeros.
But a burst has no other image near it, whereas a set of similar images always has another one slightly further away.
"""

from dataclasses import dataclass, field

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

LINK_DTYPE = np.dtype([("first", np.int64), ("second", np.int64), ("distance", np.float32), ("height", np.float32)])
"""`height` is `distance` times a penalty for other evidence that the two images are not duplicates."""

# A link up to this height always groups its images.
CERTAIN_LINK_HEIGHT = 0.06
# A cluster up to MAX_GROUP_HEIGHT is a group if the nearest image outside it is MIN_GAP_RATIO times as far away.
MAX_GROUP_HEIGHT, MIN_GAP_RATIO = 0.35, 1.5


@dataclass(slots=True)
class _Cluster:
    height: float = 0.0
    size: int = 1
    # The links inside the cluster that are not yet part of a group.
    pending_links: list[tuple[int, int]] = field(default_factory=list)


def make_links(
    first: np.ndarray, second: np.ndarray, distance: np.ndarray | float = 0, penalty: np.ndarray | float = 1
) -> np.ndarray:
    """Build an array of links.

    Args:
        first: (M,) item indices.
        second: (M,) item indices.
        distance: The distance of each pair.
        penalty: The factor from `distance` to height.

    Returns:
        (M,) records of `LINK_DTYPE`.
    """
    links = np.empty(len(first), LINK_DTYPE)
    links["first"], links["second"] = first, second
    links["distance"], links["height"] = distance, distance * penalty
    return links


def find_components(links: np.ndarray, item_count: int) -> np.ndarray:
    """Return the int64 (item_count,) index of each item's connected component in the graph of `links`."""
    graph = coo_array((np.ones(len(links), bool), (links["first"], links["second"])), shape=(item_count, item_count))
    return connected_components(graph, directed=False)[1].astype(np.int64)


def cut_dendrogram(
    links: np.ndarray,
    item_count: int,
    certain_height: float = CERTAIN_LINK_HEIGHT,
    max_size: float = np.inf,
    min_gap_ratio: float = MIN_GAP_RATIO,
) -> np.ndarray:
    """Group linked items.

    Args:
        links: Records of `LINK_DTYPE`.
        item_count: The number of items, including those without a link.
        certain_height: Links up to this height always group their items.
        max_size: The largest cluster that can become a group by being well separated.
        min_gap_ratio: The ratio of the nearest outside distance to its height at which a cluster is well separated.

    Returns:
        (item_count,) indices: for each item, the representative item of its group.
    """
    links = links[links["distance"] < MIN_GAP_RATIO * MAX_GROUP_HEIGHT]
    linked_items = np.union1d(links["first"], links["second"]).tolist()
    cluster_sets, group_sets = DisjointSet(linked_items), DisjointSet(linked_items)
    cluster_by_root: dict[int, _Cluster] = {}
    # Group numbers follow the representatives, so they must not depend on how DisjointSet selects its roots.
    representative_by_root = {item: item for item in linked_items}

    def merge_groups(first: int, second: int) -> None:
        representative = representative_by_root[group_sets[first]]
        if group_sets.merge(first, second):
            representative_by_root[group_sets[first]] = representative

    def finalize_cluster(root: int, nearest_outside_distance: float) -> _Cluster:
        """Remove and return a cluster, and make it a group if it is well separated."""
        cluster = cluster_by_root.pop(root, None) or _Cluster()
        is_separated = nearest_outside_distance >= min_gap_ratio * cluster.height
        if is_separated and cluster.height <= MAX_GROUP_HEIGHT and cluster.size <= max_size:
            while cluster.pending_links:
                merge_groups(*cluster.pending_links.pop())
        return cluster

    for first, second, distance, height in links[links["distance"].argsort(stable=True)].tolist():
        if height <= certain_height:
            merge_groups(first, second)
        first_root, second_root = cluster_sets[first], cluster_sets[second]
        if first_root == second_root:
            continue
        left, right = finalize_cluster(first_root, distance), finalize_cluster(second_root, distance)
        # Extending the longer list keeps the total cost at O(n log n).
        shorter_links, pending_links = sorted((left.pending_links, right.pending_links), key=len)
        pending_links += [*shorter_links, (first, second)]
        size = left.size + right.size
        if distance == 0:
            size -= 1  # An exact copy does not count.
        cluster_sets.merge(first, second)
        cluster_by_root[cluster_sets[first]] = _Cluster(max(left.height, right.height, height), size, pending_links)
    for root in list(cluster_by_root):
        finalize_cluster(root, np.inf)

    representatives = np.arange(item_count)
    representatives[linked_items] = [representative_by_root[group_sets[item]] for item in linked_items]
    return representatives
