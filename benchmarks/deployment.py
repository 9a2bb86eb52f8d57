"""Cold start and serving of exported models.

    python benchmarks/deployment.py DATA [--models DIR] [--load-seconds 60] [--load-model people] [--save]

It trains and exports three small models, or reuses those in --models. The cold start is `toughen predict` on one image
in a new process. The load test compares `toughen serve`, under 16 clients on loopback, with one batch prediction of the
same images. It reads the server's memory and processor time from /proc, so it needs Linux.
"""

import argparse
import http.client
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from subsets import link_classes
from timing import publish_results, time_command

import toughen
from toughen.core.memory import disable_heap_trimming
from toughen.core.threads import get_thread_count

# The data set and the options of `train`, by model name.
MODELS = {
    "people": ("celebrities", {}),
    "dinov2": ("groceries", {"model": "vit_small_patch14_dinov2"}),
    "siglip2": ("groceries", {"model": "siglip2-base"}),
}
COLD_START_COUNT = 5
CLIENT_COUNT = 16
LOAD_IMAGE_COUNT = 120
# The length of each batch, as a fraction of the length of the load test.
BATCH_DURATION_FRACTION = 0.25
MEMORY_SAMPLE_COUNT = 6


def export_model(name: str, data_directory: Path, model_directory: Path) -> Path:
    archive_path, (dataset, options) = model_directory / f"{name}.zip", MODELS[name]
    if not archive_path.exists():
        with tempfile.TemporaryDirectory() as directory:
            subset = link_classes(data_directory / dataset / "train", Path(directory, "photos"), slice(5), slice(2))
            toughen.train(subset, Path(directory, "run"), "none", **options)
            toughen.export(Path(directory, "run"), archive_path)
    return archive_path


def measure_cold_start(archive_path: Path, image_path: Path) -> dict:
    costs = [time_command("predict", archive_path, image_path) for _ in range(COLD_START_COUNT)]
    results = {"file_megabytes": round(archive_path.stat().st_size / 10**6)}
    for key in ("seconds", "processor_seconds", "peak_megabytes"):
        values = [cost[key] for cost in costs]
        results[key] = {"median": statistics.median(values), "min": min(values), "max": max(values)}
    return results


def read_process_usage(process_id: int) -> tuple[float, float]:
    """Return the processor seconds and the resident megabytes of a process."""
    fields = Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()
    user_ticks, system_ticks, resident_pages = int(fields[11]), int(fields[12]), int(fields[21])
    return (user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK"), resident_pages * os.sysconf("SC_PAGE_SIZE") / 10**6


def run_client(address: str, requests: list[tuple[bytes, str]], first_index: int, deadline: float) -> Counter:
    """Send each image of `requests` in turn until `deadline`, and count the replies with its label and the others."""
    connection, outcomes = http.client.HTTPConnection(address, timeout=60), Counter()
    for content, expected_label in itertools.islice(itertools.cycle(requests), first_index, None):
        if time.monotonic() > deadline:
            break
        connection.request("POST", "/predict", content)
        response = connection.getresponse()
        rows = json.load(response)
        outcomes["correct" if response.status == 200 and rows[0]["label"] == expected_label else "failed"] += 1
    connection.close()
    return outcomes


def measure_server(archive_path: Path, requests: list[tuple[bytes, str]], duration: float) -> dict:
    command = [sys.executable, "-m", "toughen", "serve", archive_path, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = process.stderr.readline().split("/")[2]
            start_time, start_processor_seconds = time.monotonic(), read_process_usage(process.pid)[0]
            with ThreadPoolExecutor(CLIENT_COUNT) as executor:
                first_indices = [index * len(requests) // CLIENT_COUNT for index in range(CLIENT_COUNT)]
                clients = [
                    executor.submit(run_client, address, requests, index, start_time + duration)
                    for index in first_indices
                ]
                resident_megabytes = []
                for _ in range(MEMORY_SAMPLE_COUNT):
                    time.sleep(duration / MEMORY_SAMPLE_COUNT)
                    resident_megabytes.append(round(read_process_usage(process.pid)[1]))
                outcomes = sum((client.result() for client in clients), Counter())
            seconds = time.monotonic() - start_time
            processor_seconds = read_process_usage(process.pid)[0] - start_processor_seconds
        finally:
            process.terminate()
    return {
        "requests": outcomes.total(),
        "failed_requests": outcomes["failed"],
        "images_per_second": round(outcomes["correct"] / seconds, 2),
        "images_per_processor_second": round(outcomes["correct"] / processor_seconds, 2),
        "resident_megabytes": resident_megabytes,
        "exit_status": process.returncode,
    }


def measure_batch(predictor: toughen.Predictor, image_paths: list[Path]) -> dict:
    start_time, start_processor_seconds = time.monotonic(), time.process_time()
    count = len(predictor.predict(image_paths))
    return {
        "images_per_second": round(count / (time.monotonic() - start_time), 2),
        "images_per_processor_second": round(count / (time.process_time() - start_processor_seconds), 2),
    }


def measure_load(archive_path: Path, image_paths: list[Path], duration: float) -> dict:
    """Compare the server with the mean of a batch before it and a batch after it, without their startup."""
    predictor = toughen.Predictor(archive_path)
    start_time = time.monotonic()
    labels = [prediction.label for prediction in predictor.predict(image_paths)]
    batch_paths = image_paths * max(1, round(BATCH_DURATION_FRACTION * duration / (time.monotonic() - start_time)))
    requests = [(path.read_bytes(), label) for path, label in zip(image_paths, labels, strict=True)]
    batches = [measure_batch(predictor, batch_paths)]
    server = measure_server(archive_path, requests, duration)
    batches.append(measure_batch(predictor, batch_paths))
    ratios = {key: round(server[key] / statistics.mean(batch[key] for batch in batches), 2) for key in batches[0]}
    return {"batches": batches, "server": server, "ratios": ratios}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", type=Path)
    parser.add_argument("--load-seconds", type=float, default=60)
    parser.add_argument("--load-model", choices=MODELS, default="people")
    parser.add_argument("--save", action="store_true")
    arguments = parser.parse_args()
    # `toughen predict` does this for a batch.
    disable_heap_trimming()
    results = {"threads": get_thread_count(), "cold_start": {}}
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name, (dataset, _) in MODELS.items():
            archive_path = export_model(name, arguments.data, arguments.models or Path(temporary_directory))
            image_paths = sorted((arguments.data / dataset / "test").glob("*/*"))
            results["cold_start"][name] = measure_cold_start(archive_path, image_paths[0])
            if name == arguments.load_model:
                load_paths = image_paths[:: max(1, len(image_paths) // LOAD_IMAGE_COUNT)][:LOAD_IMAGE_COUNT]
                results["load"] = {"model": name} | measure_load(archive_path, load_paths, arguments.load_seconds)
    publish_results("deployment", results)


if __name__ == "__main__":
    main()
