"""Probes that measure accuracy by pose, light direction and occlusion, on renders of the test faces."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from toughen.core.threads import map_in_threads
from toughen.datasets.image_set import ImageSet
from toughen.evaluation.robustness.audit_result import AccuracyGrid
from toughen.evaluation.robustness.probes import Probe
from toughen.ood.model_adapter import Model
from toughen.render.faces.face import Face
from toughen.render.scene import Cuboid, Light, Scene
from toughen.render.subject import SceneAssets

# In degrees.
YAWS, PITCHES = range(-60, 61, 20), (30, 15, 0, -15, -30)
AZIMUTHS, ELEVATIONS = range(-105, 106, 35), (60, 30, 0, -30)
OCCLUSION_FRACTIONS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6)
# As (x, y), with y down.
OCCLUSION_DIRECTIONS = {"from above": (0, -1), "from below": (0, 1), "from the left": (-1, 0), "from the right": (1, 0)}
# In face widths.
FACE_HEIGHT, LIGHT_DISTANCE = 1.2, 5


def measure_face_robustness(model: Model, images: ImageSet) -> dict[str, AccuracyGrid]:
    """Measure a model's accuracy on re-rendered faces.

    Args:
        model: A forward function from `run_in_eval_mode`.
        images: Test images that all have a fitted face.

    Returns:
        The grids "pose", "light" and "occlusion".
    """
    faces = [images.get_subject(index) for index in range(len(images))]
    probe = Probe(model, images.load_batch(torch.arange(len(images))), images.labels)

    def measure_scenes(title: str, rows: dict, columns: dict, build_scene: Callable[..., Scene]) -> AccuracyGrid:
        def render_batch(indices: Tensor, row: object, column: object) -> Tensor:
            renders = map_in_threads(
                lambda face: face.render_sample(build_scene(face, row, column), images.preprocessing, SceneAssets()),
                [faces[index] for index in indices.tolist()],
            )
            return torch.stack(list(renders))

        return probe.measure_grid(title, rows, columns, len(faces), render_batch)

    fractions = {f"{fraction:.0%}": fraction for fraction in OCCLUSION_FRACTIONS}
    return {
        "pose": measure_scenes("Poses", _label_angles(PITCHES), _label_angles(YAWS), _build_pose_scene),
        "light": measure_scenes("Lights", _label_angles(ELEVATIONS), _label_angles(AZIMUTHS), _build_light_scene),
        "occlusion": measure_scenes("Occlusion", OCCLUSION_DIRECTIONS, fractions, _build_occlusion_scene),
    }


def _label_angles(angles: Iterable[int]) -> dict[str, int]:
    return {f"{angle}°": angle for angle in angles}


def _build_pose_scene(face: Face, pitch: float, yaw: float) -> Scene:
    return Scene(yaw=yaw - face.pose[0], pitch=pitch - face.pose[1])


def _build_light_scene(_face: Face, elevation: float, azimuth: float) -> Scene:
    return Scene(lights=(Light.towards(azimuth, elevation, LIGHT_DISTANCE, shadows=True),), ambient=0.3, unlight=1)


def _build_occlusion_scene(_face: Face, direction: tuple[int, int], fraction: float) -> Scene:
    x, y = direction
    width, height = (fraction, FACE_HEIGHT) if x else (1, fraction * FACE_HEIGHT)
    center = x * (1 - width) / 2, y * (FACE_HEIGHT - height) / 2, -0.4
    return Scene(cuboid=Cuboid((width, height, 0.02), center, (0, 0, 0.5)))
