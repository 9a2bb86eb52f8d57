import math
import random

import numpy as np
import pytest
import trimesh

from toughen.render.composition.instancing import _compute_rotation
from toughen.render.meshes.resting_poses import find_resting_directions, sample_resting_angles


def test_box_rests_on_each_of_its_six_sides():
    directions = find_resting_directions(np.array(trimesh.creation.box((1, 0.8, 0.6)).vertices))
    assert sorted(directions.round().tolist()) == sorted(np.vstack([np.eye(3), -np.eye(3)]).tolist())


def test_resting_side_points_down_and_away_from_a_raised_camera():
    direction = np.array([0.6, 0, -0.8])
    for seed in range(8):
        _, down, away = _compute_rotation(*sample_resting_angles(direction[None], 40, random.Random(seed))) @ direction
        assert away == pytest.approx(math.sin(math.radians(40)), abs=1e-4)
        assert down > 0.6


def test_flat_mesh_rests_on_one_of_its_two_sides():
    directions = find_resting_directions(np.array([(0, 0, 0), (1, 0, 0), (0, 1, 0)], np.float32))
    assert len(directions) >= 1
    assert np.abs(directions[:, 2]).min() > 0.97
