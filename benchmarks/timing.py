"""Shared helpers that time workloads and commands, and record the results."""

import json
import platform
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

RESULTS_DIRECTORY = Path(__file__).parent / "results"
CALLS_PER_ROUND = 4
# A child process inherits its parent's peak RSS, so the command is started from this small launcher process.
LAUNCHER_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.monotonic()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print([time.monotonic() - start_time, usage.ru_utime + usage.ru_stime, usage.ru_maxrss])
"""


def measure_min_seconds(workloads: dict[str, Callable[[], Any]], rounds: int = 4) -> dict[str, float]:
    """Return the shortest processor time of each of `workloads`, in seconds.

    The workloads are interleaved over `rounds`, so that background load affects all of them. Each is called several
    times per round, so that it is not timed only on the caches and heap that another workload left.
    """
    durations: dict[str, list[float]] = {name: [] for name in workloads}
    for _ in range(rounds):
        for name, workload in workloads.items():
            durations[name] += timeit.repeat(workload, timer=time.process_time, number=1, repeat=CALLS_PER_ROUND)
    return {name: min(seconds) for name, seconds in durations.items()}


def select_clock() -> Callable[[], float]:
    """Use one thread and return the processor clock, or with --all-cores return the wall clock."""
    if "--all-cores" in sys.argv:
        return time.perf_counter
    torch.set_num_threads(1)
    return time.process_time


def time_command(*arguments: object) -> dict:
    """Run the toughen command with `arguments`, and return its duration, including startup, and its peak memory."""
    command = [sys.executable, "-c", LAUNCHER_SCRIPT, sys.executable, "-m", "toughen", *map(str, arguments)]
    seconds, processor_seconds, kilobytes = json.loads(subprocess.check_output(command))
    return {
        "seconds": round(seconds, 2),
        "processor_seconds": round(processor_seconds, 2),
        "threads": torch.get_num_threads(),
        "peak_megabytes": kilobytes // 1024,
    }


def load_or_compute(path: Path, compute: Callable[[], dict]) -> dict:
    """Return the JSON result cached at `path`, calling `compute` first if there is none."""
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def publish_results(name: str, results: dict[str, Any]) -> None:
    """Print `results` as JSON. With --save, also write them to `results/<name>.json`."""
    processor = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    machine = f"{processor}, {torch.backends.cpu.get_cpu_capability()}{gpu}, torch {torch.__version__}"
    text = json.dumps(results | {"machine": machine}, indent=2)
    print(text)
    if "--save" in sys.argv:
        (RESULTS_DIRECTORY / f"{name}.json").write_text(text + "\n")
