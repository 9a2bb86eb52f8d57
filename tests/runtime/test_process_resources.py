"""The GPUs and CPU cores that each process of a distributed job gets."""

import os
import subprocess
import sys
from subprocess import PIPE

import pytest
import torch

from toughen import ToughenError
from toughen.runtime import distributed


def test_more_processes_than_gpus_is_rejected(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    with pytest.raises(ToughenError, match=r"\b4\b.*\b2\b.*--nproc-per-node 2"):
        distributed.get_device("cuda")


def test_an_available_accelerator_other_than_cuda_is_rejected(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    with pytest.raises(ToughenError, match=r"'mps:0'.*cpu, cuda"):
        distributed.get_device("mps:0")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize(
    ("user_value", "worker_value", "is_torchrun", "expected"),
    [
        (None, "1", True, [1000]),
        (None, None, False, [1000]),
        ("1", "1", True, []),
        ("3", "3", True, []),
        (None, "1", False, []),
    ],
)
def test_cores_are_divided_among_local_processes_unless_the_user_sets_a_count(
    monkeypatch, user_value, worker_value, is_torchrun, expected
):
    thread_counts = []
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if worker_value:
        monkeypatch.setenv("OMP_NUM_THREADS", worker_value)
    if is_torchrun:
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    monkeypatch.setattr("joblib.cpu_count", lambda: 2000)
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda *_, **__: None)
    # Like torchrun, the launcher sets the variable in its own environment if it is missing.
    script = "import os; os.environ.setdefault('OMP_NUM_THREADS', '1'); print(flush=True); input()"
    environment = {"OMP_NUM_THREADS": user_value} if user_value else {}
    with subprocess.Popen([sys.executable, "-c", script], stdin=PIPE, stdout=PIPE, env=environment) as launcher:
        launcher.stdout.readline()
        monkeypatch.setattr(os, "getppid", lambda: launcher.pid)
        with distributed.join_process_group("cpu"):
            launcher.communicate(b"\n")
    assert thread_counts == expected
