"""Embedding and `predict`, against timm in each dtype that the processor accelerates, and `face_recognition`.

    python benchmarks/predicting.py DATA WORK [--all-cores] [--save]

WORK has the runs that frozen_training.py left. The dependencies are people.py's. `face_recognition` uses one core.
"""

import functools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import timm
import torch
from frozen_training import CASE_BY_BACKBONE
from people import compute_peer_embedding
from PIL import Image
from timing import publish_results, select_clock
from torchvision.transforms.v2.functional import pil_to_tensor

import toughen
from toughen.core.memory import disable_heap_trimming

HAS_BFLOAT16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
DTYPES = [torch.float32, torch.bfloat16] if HAS_BFLOAT16 else [torch.float32]
SIZE = 224
TIMM_ARGUMENTS_BY_BACKBONE = {
    "dinov2": {"model_name": "vit_small_patch14_dinov2", "img_size": SIZE},
    "siglip2": {"model_name": "vit_base_patch16_siglip_224", "act_layer": "gelu_tanh"},
}
# The number of images in a call, and the number of calls.
CALL_SHAPE_BY_BACKBONE = {"dinov2": (8, 4), "siglip2": (8, 3), "dlib": (23, 3)}
LARGE_IMAGE_COUNT = 2
LARGE_IMAGE_SIZE = (4000, 3000)


def compare_times(run_toughen: Callable, peers: list[Callable], batches: list) -> dict:
    """Alternate between toughen and `peers` on each of `batches`, and compare the total time with the best peer's."""
    clock, workloads = select_clock(), [run_toughen, *peers]
    seconds = torch.zeros(len(batches), len(workloads), dtype=torch.float64)
    for row, batch in enumerate(batches):
        for column, run_workload in enumerate(workloads):
            start_time = clock()
            run_workload(batch)
            seconds[row, column] = clock() - start_time
    milliseconds = 1000 * seconds.sum(dim=0) / sum(map(len, batches))
    batch_ratios = seconds[:, 1:].amin(dim=1) / seconds[:, 0]
    return {
        "milliseconds": {"toughen": round(milliseconds[0].item(), 1), "peer": round(milliseconds[1:].min().item(), 1)},
        "ratio": round((milliseconds[1:].min() / milliseconds[0]).item(), 2),
        "ratio_range": [round(ratio.item(), 2) for ratio in batch_ratios.aminmax()],
    }


def read_images(paths: list[Path]) -> torch.Tensor:
    return torch.stack([pil_to_tensor(Image.open(path).convert("RGB").resize((SIZE, SIZE))) for path in paths]) / 255


def build_timm_embedder(name: str, dtype: torch.dtype) -> Callable[[torch.Tensor], torch.Tensor]:
    # The time does not depend on the weights.
    network = timm.create_model(**TIMM_ARGUMENTS_BY_BACKBONE[name]).to(dtype).eval()
    network(torch.zeros(1, 3, SIZE, SIZE, dtype=dtype))
    return lambda images: network(images.to(dtype))


def embed_files(embed: Callable[[torch.Tensor], torch.Tensor], paths: list[Path]) -> torch.Tensor:
    return embed(read_images(paths))


def write_large_images(paths: list[Path], output_directory: Path) -> list[Path]:
    """Write the first images upscaled in the center of 12-megapixel JPEGs, and return the new paths."""
    for index, path in enumerate(paths[:LARGE_IMAGE_COUNT]):
        image = Image.open(path).convert("RGB")
        large_image = Image.new("RGB", LARGE_IMAGE_SIZE, image.getpixel((0, 0)))
        large_image.paste(image.resize((1500, 1500 * image.height // image.width)), (1250, 700))
        large_image.save(output_directory / f"{index}.jpg", quality=92)
    return sorted(output_directory.iterdir())


@torch.no_grad()
def measure_run(name: str, data_directory: Path, work_directory: Path) -> dict:
    classifier, (batch_size, batch_count) = toughen.load(work_directory / name), CALL_SHAPE_BY_BACKBONE[name]
    test_directory = data_directory / CASE_BY_BACKBONE[name][0] / "test"
    paths = [path for class_name in classifier.classes for path in sorted(test_directory.glob(f"{class_name}/*"))]
    paths = paths[:: max(1, len(paths) // (batch_size * batch_count))][: batch_size * batch_count]
    batches, results = [paths[index::batch_count] for index in range(batch_count)], {}
    classifier.predict(batches[0])
    if name == "dlib":
        compute_peer_embedding(paths[0])
        peers = [lambda batch: list(map(compute_peer_embedding.__wrapped__, batch))]
    else:
        embedders = [build_timm_embedder(name, dtype) for dtype in DTYPES]
        peers = [functools.partial(embed_files, embed) for embed in embedders]
        tensors = list(map(read_images, batches))
        results["embedding"] = compare_times(classifier.backbone.extract_features, embedders, tensors)
    results["predict"] = compare_times(classifier.predict, peers, batches)
    with tempfile.TemporaryDirectory() as directory:
        large_paths = write_large_images(paths, Path(directory))
        results["predict, 12 megapixels"] = compare_times(classifier.predict, peers, [large_paths] * 2)
    return results


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    disable_heap_trimming()
    results = {name: measure_run(name, *map(Path, sys.argv[1:3])) for name in CASE_BY_BACKBONE}
    publish_results("predicting", results | {"threads": torch.get_num_threads()})
