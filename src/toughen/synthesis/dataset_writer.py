"""Write synthetic images and their manifest to a directory, resumably and across processes."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from toughen.core.atomic_files import write_atomically
from toughen.core.errors import format_truncated_list
from toughen.core.progress import logger, track_progress
from toughen.core.threads import map_in_threads
from toughen.datasets.image_set import ImageSet
from toughen.datasets.names import make_directory_names
from toughen.imaging.decode import encode_png, to_pillow
from toughen.runs.file_names import MANIFEST_FILE
from toughen.runtime import distributed, seeds
from toughen.runtime.output_lock import lock_output_directory
from toughen.synthesis.config import Augmentation
from toughen.synthesis.pipeline import Batch, SynthesisPipeline

SHARD_DIRECTORY = ".manifest-parts"
CHUNK_SIZE = 64


class _Chunk(NamedTuple):
    """Up to CHUNK_SIZE images of one class. It has its own seed, so any process can generate it in any order."""

    label: int
    start_index: int

    def get_shard_path(self, output_directory: Path) -> Path:
        """Return the path of the chunk's manifest lines. The file exists once the chunk is complete."""
        return output_directory / SHARD_DIRECTORY / f"{self.label}-{self.start_index}"


def write_synthetic_dataset(
    pipeline: SynthesisPipeline, augmentation: Augmentation, output_directory: Path, count: int, seed: int
) -> Path:
    """Write the images into one subdirectory per class, and skip the chunks that an earlier call completed.

    All processes of the process group must call it.

    Args:
        pipeline: Generates the images.
        augmentation: The augmentation that the user requested.
        output_directory: A new or empty directory, or that of an earlier call with the same settings.
        count: The number of images per class.
        seed: The seed from which each chunk's seed is derived.

    Returns:
        The path of the manifest.

    Raises:
        ToughenError: If `output_directory` is locked, or was written with other settings.
    """
    images = pipeline.images
    directory_names = make_directory_names(images.classes)
    source_indices_by_label = _select_source_indices(images, augmentation)
    chunks = [_Chunk(label, start) for label in source_indices_by_label for start in range(0, count, CHUNK_SIZE)]
    manifest_path = output_directory / MANIFEST_FILE
    digit_count = len(str(count - 1))
    settings = {
        "augment": augmentation.name,
        "count": count,
        "size": images.preprocessing.size,
        "crop": images.preprocessing.crop,
        "seed": seed,
        "data": images.compute_content_hash(),
    }
    with lock_output_directory(output_directory, "synth", settings):
        is_finished = manifest_path.exists()
        assigned_chunks = [] if is_finished else chunks[distributed.get_rank() :: distributed.get_world_size()]
        pending_chunks = [chunk for chunk in assigned_chunks if not chunk.get_shard_path(output_directory).exists()]
        for chunk in track_progress(pending_chunks, "Synthesizing", len(pending_chunks)):
            output_indices = np.arange(chunk.start_index, min(count, chunk.start_index + CHUNK_SIZE))
            source_indices = source_indices_by_label[chunk.label].take(output_indices, mode="wrap")
            with seeds.seed_torch(seed, *chunk):
                batch = pipeline(torch.from_numpy(source_indices))
            class_name = images.classes[chunk.label]
            _write_chunk(output_directory, chunk, class_name, directory_names[chunk.label], batch, digit_count)
        distributed.wait_at_barrier()
        if distributed.is_main_process():
            if not is_finished:
                shards = (chunk.get_shard_path(output_directory).read_bytes() for chunk in chunks)
                write_atomically(manifest_path, shards)
            shutil.rmtree(output_directory / SHARD_DIRECTORY, ignore_errors=True)
    distributed.wait_at_barrier()
    logger.info(f"{count * len(source_indices_by_label):,} images and their manifest are in {output_directory}.")
    return manifest_path


def _select_source_indices(images: ImageSet, augmentation: Augmentation) -> dict[int, np.ndarray]:
    """Return the indices of the images that `augmentation` can use, for each label that has any."""
    labels = images.entries["label"]
    is_usable = images.entries["has_subject"] if augmentation.renderer else np.ones(len(images), bool)
    if "rfc" in augmentation.frequency_mixes:
        # RFC mixes two images of one class.
        is_usable = is_usable & (np.bincount(labels)[labels] > 1)
    indices_by_label = {
        label: np.flatnonzero(is_usable & (labels == label)) for label in np.unique(labels[is_usable]).tolist()
    }
    skipped_classes = [name for label, name in enumerate(images.classes) if label not in indices_by_label]
    if skipped_classes:
        logger.warning(
            f"Skipped {format_truncated_list(skipped_classes)}: no source image there is usable by {augmentation.name}."
        )
    return indices_by_label


def _write_chunk(
    output_directory: Path, chunk: _Chunk, class_name: str, directory_name: str, batch: Batch, digit_count: int
) -> None:
    (output_directory / directory_name).mkdir(exist_ok=True)
    (output_directory / SHARD_DIRECTORY).mkdir(exist_ok=True)

    def write_image(index: int) -> str:
        """Write image `index` of the batch, and return its manifest line."""
        relative_path = f"{directory_name}/{chunk.start_index + index:0{digit_count}}.png"
        write_atomically(output_directory / relative_path, encode_png(to_pillow(batch.images[index])), sync=False)
        record = {"file": relative_path, "class": class_name, **batch.origins[index]}
        return json.dumps(record, default=lambda scene: scene.to_dict()) + "\n"

    manifest_lines = "".join(map_in_threads(write_image, range(len(batch.images))))
    write_atomically(chunk.get_shard_path(output_directory), manifest_lines.encode(), sync=False)
