"""Write scenes with many objects as a COCO or YOLO data set, resumably and across processes."""

import io
import itertools
import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from PIL import Image

from toughen.core.atomic_files import write_atomically
from toughen.core.progress import logger, track_progress
from toughen.core.threads import map_in_threads
from toughen.imaging.decode import encode_png
from toughen.runs import file_names
from toughen.runtime import distributed, seeds
from toughen.runtime.output_lock import lock_output_directory
from toughen.synthesis.dataset_writer import SHARD_DIRECTORY
from toughen.synthesis.detection_objects import LabeledObjects
from toughen.synthesis.detection_scenes import DetectionScene, DetectionSceneGenerator

ANNOTATION_FORMATS = ("coco", "yolo")
SCENES_PER_CHUNK = 16
JPEG_QUALITY = 95


def write_detection_dataset(
    generator: DetectionSceneGenerator,
    objects: LabeledObjects,
    annotation_format: str,
    output_directory: Path,
    count: int,
    seed: int,
) -> Path:
    """Write scenes and their annotations, and skip the chunks that an earlier call completed.

    All processes of the process group must call it.

    Args:
        generator: Renders the scenes.
        objects: The generator's objects.
        annotation_format: One of `ANNOTATION_FORMATS`.
        output_directory: A new or empty directory, or that of an earlier call with the same settings.
        count: The number of scenes.
        seed: The seed from which each scene's seed is derived.

    Returns:
        The path of the manifest.

    Raises:
        ToughenError: If `output_directory` is locked, or was written with other settings.
    """
    settings = {
        # A job without a format has this key too, so neither kind of job resumes the other.
        "augment": f"scenes in {annotation_format} format",
        "count": count,
        "size": generator.config.size,
        "seed": seed,
        "data": objects.content_hash,
        "backgrounds": generator.backgrounds and generator.backgrounds.content_hash,
    }
    writer = _SceneWriter(generator, objects, annotation_format, output_directory, count, seed)
    manifest_path = output_directory / file_names.MANIFEST_FILE
    with lock_output_directory(output_directory, "synth", settings):
        is_finished = manifest_path.exists()
        assigned_starts = [] if is_finished else writer.starts[distributed.get_rank() :: distributed.get_world_size()]
        pending_starts = [start for start in assigned_starts if not writer.get_shard_path(start).exists()]
        for start in track_progress(pending_starts, "Rendering scenes", len(pending_starts)):
            writer.write_chunk(start)
        distributed.wait_at_barrier()
        if distributed.is_main_process():
            if not is_finished:
                writer.write_index_files()
            shutil.rmtree(output_directory / SHARD_DIRECTORY, ignore_errors=True)
    distributed.wait_at_barrier()
    logger.info(f"{count:,} scenes and their {annotation_format.upper()} annotations are in {output_directory}.")
    return manifest_path


def encode_run_lengths(instance_map: np.ndarray, instance_count: int) -> list[list[int]]:
    """Encode each instance's mask as COCO's uncompressed RLE.

    Args:
        instance_map: (H, W) instance numbers from 1, and 0 elsewhere.
        instance_count: The number of instances.

    Returns:
        For each instance, the lengths of the alternating runs of other pixels and of its own, in column-major order.
    """
    values = instance_map.ravel(order="F")
    starts = np.append(0, np.flatnonzero(values[1:] != values[:-1]) + 1)
    runs, run_values = np.column_stack([starts, np.append(starts[1:], len(values))]), values[starts]
    return [
        np.trim_zeros(np.diff(runs[run_values == number].ravel(), prepend=0, append=len(values)), "b").tolist()
        for number in range(1, instance_count + 1)
    ]


class _SceneWriter:
    """Writes chunks of scenes. A chunk's shard has one JSON record per scene, and exists once the chunk is complete."""

    def __init__(
        self,
        generator: DetectionSceneGenerator,
        objects: LabeledObjects,
        annotation_format: str,
        directory: Path,
        count: int,
        seed: int,
    ) -> None:
        self._generator, self._objects, self._directory = generator, objects, directory
        self._is_coco = annotation_format == "coco"
        self._count, self._seed, self._size = count, seed, generator.config.size
        self.starts = range(0, count, SCENES_PER_CHUNK)

    def get_shard_path(self, start: int) -> Path:
        return self._directory / SHARD_DIRECTORY / str(start)

    def write_chunk(self, start: int) -> None:
        records = map_in_threads(self._write_scene, range(start, min(start + SCENES_PER_CHUNK, self._count)))
        self._write_file(self.get_shard_path(start), "".join(json.dumps(record) + "\n" for record in records).encode())

    def write_index_files(self) -> None:
        """Write the files that cover all scenes. The manifest is last, so it marks the job as finished."""
        if self._is_coco:
            write_atomically(self._directory / file_names.COCO_ANNOTATIONS_FILE, self._iter_coco_json())
        else:
            images = file_names.IMAGES_DIRECTORY
            classes = self._objects.classes
            content = {"train": images, "val": images, "nc": len(classes), "names": classes}
            write_atomically(
                self._directory / file_names.YOLO_DATA_FILE, yaml.safe_dump(content, sort_keys=False).encode()
            )
        lines = (json.dumps(record["manifest"]).encode() + b"\n" for record in self._iter_records())
        write_atomically(self._directory / file_names.MANIFEST_FILE, lines)

    def _write_scene(self, index: int) -> dict[str, Any]:
        seed = seeds.derive_seed(self._seed, index)
        scene = self._generator.render(seed)
        stem = f"{index:0{len(str(self._count - 1))}}"
        relative_path = f"{file_names.IMAGES_DIRECTORY}/{stem}.jpg"
        buffer = io.BytesIO()
        Image.fromarray(scene.pixels.transpose(1, 2, 0)).save(buffer, "JPEG", quality=JPEG_QUALITY, subsampling=0)
        self._write_file(self._directory / relative_path, buffer.getvalue())
        instances = [
            {
                "class": self._objects.classes[self._objects.labels[object_index]],
                "source": self._objects.paths[object_index],
                "box": box,
                "visible_fraction": round(fraction, 4),
            }
            for object_index, box, fraction in zip(
                scene.object_indices.tolist(), scene.boxes.tolist(), scene.visible_fractions.tolist(), strict=True
            )
        ]
        manifest = {"file": relative_path, "setting": scene.setting, "seed": seed, "instances": instances}
        if self._is_coco:
            return {"manifest": manifest, "annotations": self._build_coco_annotations(scene)}
        self._write_file(self._directory / file_names.LABELS_DIRECTORY / f"{stem}.txt", self._encode_yolo_labels(scene))
        mask_path = self._directory / file_names.MASKS_DIRECTORY / f"{stem}.png"
        self._write_file(mask_path, encode_png(Image.fromarray(scene.instance_map)))
        return {"manifest": manifest}

    def _build_coco_annotations(self, scene: DetectionScene) -> list[dict[str, Any]]:
        masks = encode_run_lengths(scene.instance_map, len(scene.labels))
        return [
            {
                "category_id": label + 1,
                "bbox": [left, top, right - left, bottom - top],
                "area": sum(counts[1::2]),
                "iscrowd": 0,
                "segmentation": {"size": [self._size, self._size], "counts": counts},
            }
            for label, (left, top, right, bottom), counts in zip(
                scene.labels.tolist(), scene.boxes.tolist(), masks, strict=True
            )
        ]

    def _encode_yolo_labels(self, scene: DetectionScene) -> bytes:
        low, high = scene.boxes[:, :2] / self._size, scene.boxes[:, 2:] / self._size
        rows = zip(scene.labels.tolist(), np.hstack([(low + high) / 2, high - low]).tolist(), strict=True)
        return "".join(f"{label} {x:.7f} {y:.7f} {w:.7f} {h:.7f}\n" for label, (x, y, w, h) in rows).encode()

    def _iter_coco_json(self) -> Iterator[bytes]:
        """Yield `annotations.json` in pieces, so that memory does not grow with the number of scenes."""
        categories = ({"id": label + 1, "name": name} for label, name in enumerate(self._objects.classes))
        images = (
            {
                "id": image_id,
                "file_name": Path(record["manifest"]["file"]).name,
                "width": self._size,
                "height": self._size,
            }
            for image_id, record in enumerate(self._iter_records(), 1)
        )
        annotation_ids = itertools.count(1)
        annotations = (
            {"id": next(annotation_ids), "image_id": image_id, **annotation}
            for image_id, record in enumerate(self._iter_records(), 1)
            for annotation in record["annotations"]
        )
        yield b'{"info": {"description": "Synthetic scenes from toughen"}, "licenses": []'
        for key, items in {"categories": categories, "images": images, "annotations": annotations}.items():
            yield from _iter_json_array_member(key, items)
        yield b"}\n"

    def _iter_records(self) -> Iterator[dict[str, Any]]:
        for start in self.starts:
            yield from map(json.loads, self.get_shard_path(start).read_bytes().splitlines())

    def _write_file(self, path: Path, content: bytes) -> None:
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, content, sync=False)


def _iter_json_array_member(key: str, items: Iterable[dict[str, Any]]) -> Iterator[bytes]:
    yield f',\n"{key}": ['.encode()
    for index, item in enumerate(items):
        yield (b",\n" if index else b"\n") + json.dumps(item, separators=(",", ":")).encode()
    yield b"]"
