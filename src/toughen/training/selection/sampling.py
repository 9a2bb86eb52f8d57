"""Samples of a data set's classes and files. Their size is bounded, so selection costs the same for any data set."""

import hashlib
import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping

from toughen.datasets.scanning import Sample
from toughen.imaging.video import make_frame_path, parse_frame_path

MAX_SAMPLED_CLASSES = 24


def group_paths_by_class(samples: Iterable[Sample]) -> dict[str, list[str]]:
    """Return the paths of each class, with the classes and the paths in a pseudo-random order that their names fix.

    A prefix is then a sample, in which adding or removing a file replaces at most one element. A video is one
    file, which its middle frame represents.
    """
    paths_by_class, frame_paths_by_video = defaultdict(list), defaultdict(list)
    for path, class_name in samples:
        if frame := parse_frame_path(path):
            frame_paths_by_video[class_name, frame[0]].append(path)
        else:
            paths_by_class[class_name].append(path)
    for (class_name, _), frame_paths in frame_paths_by_video.items():
        paths_by_class[class_name].append(frame_paths[len(frame_paths) // 2])
    return {
        name: sorted(paths_by_class[name], key=lambda path: _hash_name(os.path.basename(path)))
        for name in sorted(paths_by_class, key=_hash_name)
    }


def list_candidate_images(path: str) -> list[str]:
    """Return `path` and, if it is the middle frame of a video, the frames at one and at three quarters of it."""
    if not (frame := parse_frame_path(path)):
        return [path]
    video_path, index = frame
    return list(dict.fromkeys(make_frame_path(video_path, index * factor // 2) for factor in (2, 1, 3)))


def sample_classes(paths_by_class: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """Return the first MAX_SAMPLED_CLASSES entries of `paths_by_class`."""
    return dict(itertools.islice(paths_by_class.items(), MAX_SAMPLED_CLASSES))


def sample_paths(paths_by_class: Mapping[str, list[str]], count: int) -> list[str]:
    """Return up to `count` paths, taken from the classes in round-robin order."""
    rounds = itertools.zip_longest(*paths_by_class.values())
    return list(itertools.islice(filter(None, itertools.chain.from_iterable(rounds)), count))


def _hash_name(name: str) -> bytes:
    return hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest()
