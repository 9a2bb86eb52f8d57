"""`toughen train` for a fixed number of steps on 50,000 images and on 500,000: time per image, and peak memory.

    python benchmarks/scale.py [--save]

Writes 2 GB of noise images to the temporary directory, and removes them.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from timing import publish_results

IMAGE_COUNTS = (50_000, 500_000)
CLASS_COUNT, STEP_COUNT, BATCH_SIZE = 100, 100, 128
PPM_HEADER, PIXEL_BYTES = b"P6 32 32 255\n", 32 * 32 * 3


def write_noise_images(directory: Path, start: int, stop: int) -> None:
    rng = np.random.default_rng(start)
    for label in range(CLASS_COUNT):
        (directory / str(label)).mkdir(parents=True, exist_ok=True)
    for index in range(start, stop):
        (directory / str(index % CLASS_COUNT) / f"{index}.ppm").write_bytes(PPM_HEADER + rng.bytes(PIXEL_BYTES))


def measure_training(data_directory: Path, run_directory: Path, image_count: int) -> dict:
    recipe = ["--model", "compact", "--batch-size", str(BATCH_SIZE), "--steps", str(STEP_COUNT)]
    command = ["train", data_directory, "--out", run_directory, "--augment", "rfc+apr", "--holdout", "0", *recipe]
    start_time = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "toughen", *command], stderr=subprocess.PIPE, stdout=sys.stderr, text=True
    ) as process:
        # These log lines mark the end of reading and the end of training.
        time_by_marker = {"Training with": 0.0, "Report": 0.0}
        for line in process.stderr:
            time_by_marker |= {marker: time.perf_counter() for marker in time_by_marker if marker in line}
        _, exit_status, usage = os.wait4(process.pid, 0)
    assert exit_status == 0
    reading_end, training_end = time_by_marker.values()
    return {
        "images": image_count,
        "decoded_megabytes": round(image_count * PIXEL_BYTES / 1e6),
        "reading_microseconds_per_image": round((reading_end - start_time) / image_count * 1e6),
        "training_microseconds_per_image": round((training_end - reading_end) / (STEP_COUNT * BATCH_SIZE) * 1e6),
        "peak_megabytes": round(usage.ru_maxrss / 1000),
    }


if __name__ == "__main__":
    cases = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        for previous_count, image_count in zip((0, *IMAGE_COUNTS), IMAGE_COUNTS, strict=False):
            write_noise_images(Path(temporary_directory, "data"), previous_count, image_count)
            cases.append(
                measure_training(
                    Path(temporary_directory, "data"), Path(temporary_directory, f"run-{image_count}"), image_count
                )
            )
    publish_results("scale", {"cases": cases})
