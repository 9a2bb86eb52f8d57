"""Finding a face and its landmarks on one core, against mediapipe, which needs a separate environment.

    python3.11 -m venv PEER && PEER/bin/pip install mediapipe==0.10.21
    python benchmarks/landmarks.py DATA PEER/bin/python [--save]

Both decode each file, and take turns on it. The median is the time for an easy photo. The mean includes toughen's
further search in the photos that leave doubt.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from timing import publish_results

from toughen.datasets.scanning import list_images
from toughen.faces.search import find_face

DIRECTORIES = "celebrities/test", "pointing04/test", "london/neutral"
IMAGE_COUNT = 100
# For each path on a line of its input, it prints the processor time and whether it found a face.
PEER_SCRIPT = """
import sys, time, cv2, mediapipe
mesh = mediapipe.solutions.face_mesh.FaceMesh(static_image_mode=True)
for line in sys.stdin:
    start_time = time.process_time()
    faces = mesh.process(cv2.cvtColor(cv2.imread(line.strip()), cv2.COLOR_BGR2RGB)).multi_face_landmarks
    print(time.process_time() - start_time, int(bool(faces)), flush=True)
"""


def measure_directory(directory: Path, peer: subprocess.Popen) -> dict:
    paths = list_images(directory)
    paths = paths[:: max(1, len(paths) // IMAGE_COUNT)][:IMAGE_COUNT]
    rows = []
    # The first image is run twice, to load the models.
    for path in [paths[0], *paths]:
        start_time = time.process_time()
        face = find_face(path, 112)
        seconds = time.process_time() - start_time
        print(path, file=peer.stdin, flush=True)
        rows.append([(seconds, face is not None), tuple(map(float, peer.stdout.readline().split()))])
    seconds, is_found = np.array(rows[1:]).T
    return {
        name: {
            "median_milliseconds": round(1000 * np.median(seconds[index]), 1),
            "mean_milliseconds": round(1000 * seconds[index].mean(), 1),
            "found": f"{is_found[index].sum():.0f} of {len(paths)}",
        }
        for index, name in enumerate(("toughen", "mediapipe"))
    }


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    command = [sys.argv[2], "-I", "-c", PEER_SCRIPT]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        results = {name: measure_directory(Path(sys.argv[1], name), process) for name in DIRECTORIES}
    publish_results("landmarks", results)
