"""Extracting a frozen backbone's features of real images and synthetic views, cached in the run directory."""

import time
import uuid
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toughen.core.atomic_files import encode_json
from toughen.core.errors import ToughenError
from toughen.core.progress import track_progress
from toughen.core.threads import map_ahead
from toughen.datasets.image_set import ImageSet
from toughen.models.backbones.frozen_backbone import FrozenBackbone
from toughen.runs.file_names import FEATURE_SHARD_PATTERN, FEATURES_FILE
from toughen.runtime import distributed, seeds
from toughen.runtime.prefetch import get_worker_count, map_in_workers
from toughen.runtime.tensor_files import load_tensors, save_tensors, serialize_tensors
from toughen.synthesis.parameters import get_custom_parameters
from toughen.synthesis.pipeline import SynthesisPipeline

SHARD_INTERVAL_SECONDS = 10.0
IMAGES_PER_THREAD = 16
GPU_PIXELS_PER_BATCH = 64 * 224**2

_LoadBatch = Callable[[np.ndarray], tuple[Tensor, list[int], list[list[int]]]]
"""Maps indices into the requested keys to uint8 images, and for each image to the digest of its mix source or 0, and
to the digests of all the images that it was synthesized from."""


class FeatureCache:
    """A cache of features keyed by image content, so that moving or relabeling a file needs no recomputation.

    A synthetic view may contain other images than its source, such as the donor of a face's surroundings. It is
    recomputed if any of them is no longer a training image, so that nothing of a removed image remains.

    Args:
        backbone: The feature extractor.

    Attributes:
        computed_count: Number of cache misses since `open`.
    """

    def __init__(self, backbone: FrozenBackbone) -> None:
        self.backbone = backbone
        self.computed_count = 0
        self._run_directory: Path | None = None
        self._row_by_key: dict[int, int] = {}
        self._features = torch.zeros(0, backbone.feature_dim, dtype=torch.float16)
        self._mix_source_digests = torch.zeros(0, dtype=torch.int64)
        # One row per entry, padded with zeros. It is all zeros for a real image, and for a view of format 2.
        self._input_digests = torch.zeros(0, 0, dtype=torch.int64)
        self._used_keys: set[int] = set()

    def open(self, run_directory: Path) -> None:
        """Load the features in `run_directory`, and save new ones there. All processes must call this together."""
        self._run_directory = run_directory
        self._used_keys = set()
        self.computed_count = 0
        tables = []
        for path in [*run_directory.glob(FEATURES_FILE), *sorted(run_directory.glob(FEATURE_SHARD_PATTERN))]:
            with suppress(ToughenError):  # The features in a corrupt file are recomputed.
                table = load_tensors(path, "")
                if "features" in table and table["features"].shape[1:] == (self.backbone.feature_dim,):
                    tables.append({"inputs": torch.zeros(len(table["keys"]), 0, dtype=torch.int64)} | table)
        self._append_tables(tables)
        distributed.wait_at_barrier()

    def close(self) -> None:
        """Stop saving features and sharing work with other processes. Cached features stay available."""
        self._run_directory = None

    def embed_images(self, images: ImageSet, description: str = "Embedding images") -> Tensor:
        """Get or compute the features of real images.

        Args:
            images: N images.
            description: The label of the progress bar.

        Returns:
            float16 features (N, backbone.feature_dim).
        """

        def load_batch(indices: np.ndarray) -> tuple[Tensor, list[int], list[list[int]]]:
            return images.load_batch(torch.from_numpy(indices)), [0] * len(indices), [[]] * len(indices)

        features, _ = self._get_or_compute(images.entries["digest"].view(np.int64), load_batch, description)
        return features

    def embed_views(
        self, pipeline: SynthesisPipeline, source_indices: np.ndarray, view_indices: np.ndarray, seed: int
    ) -> tuple[Tensor, Tensor]:
        """Get or compute the features of synthetic views.

        Args:
            pipeline: The generator of the views.
            source_indices: Each view's source, as an index into `pipeline.images` (N,).
            view_indices: Each view's index among the views of its source (N,).
            seed: The run's seed.

        Returns:
            float16 features (N, backbone.feature_dim), and the digest of the same-class image that was mixed into each
            view, or 0 (N,).
        """
        images = pipeline.images
        digests = images.entries["digest"]
        augmentation_hash = zlib.crc32(pipeline.augmentation.name.encode())
        view_seeds = [
            (seed, augmentation_hash, digest, view_index)
            for digest, view_index in zip(digests[source_indices].tolist(), view_indices.tolist(), strict=True)
        ]
        # A view depends on these inputs too, so they are part of its cache key.
        other_inputs = []
        if parameters := get_custom_parameters(pipeline.augmentation):
            other_inputs.append(zlib.crc32(encode_json(parameters)))
        if pipeline.backgrounds:
            other_inputs.append(int(pipeline.backgrounds.content_hash, 16))
        sequences = (np.random.SeedSequence((*view_seed, *other_inputs)) for view_seed in view_seeds)
        keys = np.array([sequence.generate_state(1, np.uint64)[0] for sequence in sequences], np.uint64)
        signed_digests = digests.view(np.int64).tolist()
        digest_by_path = {images.get_path(index): digest for index, digest in enumerate(signed_digests)}

        self._evict_stale_views(keys.view(np.int64), images, source_indices)

        def synthesize_batch(indices: np.ndarray) -> tuple[Tensor, list[int], list[list[int]]]:
            views = []
            for index in indices.tolist():
                with seeds.seed_torch(*view_seeds[index]):
                    views.append(pipeline(torch.from_numpy(source_indices[index : index + 1])))
            mix_source_digests = [digest_by_path.get(view.get_mix_source(0) or "", 0) for view in views]
            input_digests = []
            for source_index, view in zip(source_indices[indices].tolist(), views, strict=True):
                other_paths = set(_iter_strings(view.origins[0])) - {images.get_path(source_index)}
                other_digests = sorted(digest_by_path[path] for path in other_paths if path in digest_by_path)
                input_digests.append([signed_digests[source_index], *other_digests])
            return torch.cat([view.images for view in views]), mix_source_digests, input_digests

        return self._get_or_compute(keys.view(np.int64), synthesize_batch, "Embedding synthetic views")

    def to_bytes(self) -> bytes:
        """Return a safetensors file of the entries requested since `open`, which omits those of removed images."""
        keys = sorted(self._used_keys)
        input_digests = self._input_digests[[self._row_by_key[key] for key in keys]]
        return serialize_tensors(_create_table(keys, *self._get_rows(keys), input_digests[:, input_digests.any(dim=0)]))

    def _evict_stale_views(self, keys: np.ndarray, images: ImageSet, source_indices: np.ndarray) -> None:
        """Evict views whose inputs are unrecorded or not all in `images`, or whose mix source has left their class."""
        digests, labels = images.entries["digest"].view(np.int64).tolist(), images.entries["label"].tolist()
        known_digests, labeled_digests = set(digests), set(zip(digests, labels, strict=True))
        for key, source_index in zip(keys.tolist(), source_indices.tolist(), strict=True):
            if (row := self._row_by_key.get(key)) is None:
                continue
            input_digests = set(self._input_digests[row].tolist()) - {0}
            mix_source_digest = int(self._mix_source_digests[row]) or digests[source_index]
            has_same_class = (mix_source_digest, labels[source_index]) in labeled_digests
            if not (input_digests and input_digests <= known_digests and has_same_class):
                del self._row_by_key[key]

    def _get_or_compute(self, keys: np.ndarray, load_batch: _LoadBatch, description: str) -> tuple[Tensor, Tensor]:
        """Return the features and mix source digests for `keys`, and compute those that are missing."""
        requested_keys = keys.tolist()
        self._used_keys.update(requested_keys)
        index_by_missing_key = {key: index for index, key in enumerate(requested_keys) if key not in self._row_by_key}
        missing_indices = np.fromiter(index_by_missing_key.values(), int)
        self.computed_count += len(missing_indices)
        if self._run_directory:
            missing_indices = missing_indices[distributed.get_rank() :: distributed.get_world_size()]
        tables = self._compute_tables(keys, missing_indices, load_batch, description)
        if self._run_directory:
            tables = [table for process_tables in distributed.gather_objects(tables) for table in process_tables]
        self._append_tables(tables)
        return self._get_rows(requested_keys)

    def _compute_tables(
        self, keys: np.ndarray, indices: np.ndarray, load_batch: _LoadBatch, description: str
    ) -> list[dict[str, Tensor]]:
        """Return one table per batch of `keys[indices]`. While the cache is open, also save them as shards."""
        device = self.backbone.mean.device
        if device.type == "cpu":
            batch_size = IMAGES_PER_THREAD * torch.get_num_threads()
        else:
            batch_size = max(1, GPU_PIXELS_PER_BATCH // max(self.backbone.architecture.input_size, 224) ** 2)
        index_batches = [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]
        batch_count = len(index_batches)

        def load_arrays(batch_indices: np.ndarray) -> tuple[Any, ...]:
            images, *digests = load_batch(batch_indices)
            return images.numpy(), *digests

        def iter_batches() -> Generator[tuple[Any, ...]]:
            # Views are seeded through torch's global generator, so one process renders only one at a time.
            if worker_count := get_worker_count(device):
                yield from map_in_workers(load_arrays, index_batches, worker_count)
            else:
                yield from map_ahead(load_arrays, index_batches)

        tables = []
        saved_count = 0
        last_save_time = time.monotonic()
        with closing(iter_batches()) as batches:
            for batch_indices in track_progress(index_batches, description, batch_count):
                images, mix_source_digests, input_digests = next(batches)
                with torch.no_grad():
                    features = self.backbone.extract_features(torch.from_numpy(images).to(device) / 255)
                batch_keys = keys[batch_indices].tolist()
                inputs = _concatenate_padded([torch.tensor([digests], dtype=torch.int64) for digests in input_digests])
                tables.append(
                    _create_table(batch_keys, features.half().cpu(), torch.tensor(mix_source_digests), inputs)
                )
                should_save = len(tables) == batch_count or time.monotonic() - last_save_time > SHARD_INTERVAL_SECONDS
                if self._run_directory and should_save:
                    shard_path = self._run_directory / FEATURE_SHARD_PATTERN.replace("*", uuid.uuid4().hex)
                    save_tensors(shard_path, _concatenate_tables(tables[saved_count:]))
                    saved_count = len(tables)
                    last_save_time = time.monotonic()
        return tables

    def _append_tables(self, tables: list[dict[str, Tensor]]) -> None:
        if not tables:
            return
        keys = torch.cat([table["keys"] for table in tables]).tolist()
        self._row_by_key.update((key, row) for row, key in enumerate(keys, start=len(self._features)))
        self._features = torch.cat([self._features, *(table["features"] for table in tables)])
        self._mix_source_digests = torch.cat([self._mix_source_digests, *(table["classmates"] for table in tables)])
        self._input_digests = _concatenate_padded([self._input_digests, *(table["inputs"] for table in tables)])

    def _get_rows(self, keys: list[int]) -> tuple[Tensor, Tensor]:
        rows = torch.tensor([self._row_by_key[key] for key in keys], dtype=torch.int64)
        return self._features[rows], self._mix_source_digests[rows]


def _create_table(
    keys: list[int], features: Tensor, mix_source_digests: Tensor, input_digests: Tensor
) -> dict[str, Tensor]:
    """Return cache entries under the names that a run stores."""
    key_tensor = torch.tensor(keys, dtype=torch.int64)
    return {"keys": key_tensor, "features": features, "classmates": mix_source_digests, "inputs": input_digests}


def _concatenate_tables(tables: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: _concatenate_padded([table[name] for table in tables]) for name in tables[0]}


def _concatenate_padded(tensors: list[Tensor]) -> Tensor:
    """Concatenate vectors, or matrices whose missing columns are filled with zeros."""
    if tensors[0].ndim == 1:
        return torch.cat(tensors)
    column_count = max(tensor.shape[1] for tensor in tensors)
    return torch.cat([torch.nn.functional.pad(tensor, (0, column_count - tensor.shape[1])) for tensor in tensors])


def _iter_strings(value: Any) -> Iterator[str]:
    """Yield the strings at any depth of `value`, an entry of `Batch.origins`. They include the paths of its inputs."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_strings(item)
