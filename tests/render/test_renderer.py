import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from reference import pixels

from toughen.render.lighting import Lighting, PointLight
from toughen.render.primitives import build_box, build_grid_mesh, build_rotation_matrix, compute_yaw_and_pitch
from toughen.render.renderer import render_surfaces
from toughen.render.surface import Surface, compute_vertex_normals, pack_texture

HEIGHT, WIDTH = 19, 27
VIEW = np.array([[WIDTH / 2, 0, WIDTH / 2], [0, HEIGHT / 2, HEIGHT / 2]])


def render_image(surfaces, lighting=None, antialias=False):
    image = np.zeros((3, HEIGHT, WIDTH), np.uint8)
    render_surfaces(surfaces, VIEW, lighting or Lighting(), image, antialias)
    return image


def make_plane(depth, **options):
    xs, ys = np.meshgrid([-2, 2], [-2, 2])
    return Surface(*build_grid_mesh(np.dstack([xs, ys, np.full((2, 2), depth)])), **options)


def make_random_surface(rng, **options):
    return Surface(
        rng.uniform(-1.4, 1.4, (24, 3)).astype(np.float32),
        np.arange(24, dtype=np.int32).reshape(8, 3),
        normals=rng.normal((0, 0, -1), 0.3, (24, 3)),
        texture=pack_texture(Image.fromarray(rng.integers(40, 256, (5, 7, 4), np.uint8))),
        uv=rng.uniform(-0.1, 1.1, (24, 2)),
        color=rng.uniform(0.3, 1, (24, 3)),
        gloss=rng.uniform(0, 0.5, 24),
        lighting_weight=rng.uniform(0, 1, 24),
        **options,
    )


@pytest.mark.parametrize("seed", range(3))
def test_render_matches_per_pixel_reference(seed):
    rng = np.random.default_rng(seed)
    surfaces = [
        make_random_surface(rng),
        make_random_surface(rng, opacity=0.6),
        make_random_surface(rng, multiply_blend=True),
    ]
    lights = [PointLight((2, -1, -3), (0.9, 0.7, 0.5)), PointLight((-3, 1, -2), (0.1, 0.3, 0.4))]
    lighting = Lighting(lights, (0.2, 0.25, 0.3), exposure=1.2)
    expected = pixels.render_reference(surfaces, VIEW, lighting, HEIGHT, WIDTH)
    assert expected.std() > 20
    # Each of the three layers is rounded to integer gray levels.
    np.testing.assert_allclose(render_image(surfaces, lighting), expected, atol=1.5)


@pytest.mark.parametrize("size", [1, 37, 130, 450])
def test_backdrop_matches_the_general_shading(size):
    rng = np.random.default_rng(0)
    texture = pack_texture(Image.fromarray(rng.integers(40, 256, (7, 5, 3), np.uint8)))
    plane = make_plane(1, texture=texture, uv=[(0.1, 0), (1, 0.2), (0, 0.8), (0.9, 1)], color=(0.9, 0.6, 1.3))
    plane = replace(plane, lighting_weight=0.5, casts_shadow=False)
    boxes = [Surface(*build_box(center, (1, 1, 0.2))) for center in ((0, 0, 0), (1, -1, 2))]
    lighting = Lighting([PointLight((2, -1, -3), (0.9, 0.7, 0.5), True)], (0.2, 0.25, 0.3), 1.2, shadow_radius=5)
    view, images = np.array([[1, 0, 2], [0, 1, 2]]) * size / 4, np.zeros((2, 3, size, size), np.uint8)
    for image, is_backdrop in zip(images, (False, True), strict=True):
        render_surfaces([replace(plane, is_backdrop=is_backdrop), *boxes], view, lighting, image)
    errors = np.abs(images[0].astype(int) - images[1])
    assert errors.mean() < 0.15
    assert np.percentile(errors, 98) <= 1


def test_kernels_pass_with_jit_disabled():
    """The interpreter checks array bounds, which compiled kernels do not."""
    reference_test = f"{__file__}::test_render_matches_per_pixel_reference[0]"
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            reference_test,
            f"{__file__}::test_box_casts_shadow_away_from_light",
            f"{__file__}::test_backdrop_matches_the_general_shading[37]",
        ],
        env=os.environ | {"NUMBA_DISABLE_JIT": "1"},
        capture_output=True,
        text=True,
    )
    assert "3 passed" in result.stdout, result.stdout


@given(st.integers(0, 10**6), st.booleans())
def test_shared_edges_leave_no_gap(seed, snap_to_pixel_centers):
    grid = np.stack(np.meshgrid(np.linspace(-1.5, 1.5, 9), np.linspace(-1.5, 1.5, 9)), axis=-1)
    grid += np.random.default_rng(seed).uniform(-0.15, 0.15, grid.shape)
    if snap_to_pixel_centers:
        grid = np.round(grid * VIEW.diagonal()) / VIEW.diagonal()
    assert (render_image([Surface(*build_grid_mesh(np.dstack([grid, np.zeros((9, 9))])))]) == 255).all()


@pytest.mark.parametrize("coordinate", [np.nan, np.inf, 1e30])
def test_offscreen_triangle_with_extreme_coordinates_draws_nothing(coordinate):
    vertices = np.array([[coordinate, 0, 0], [5, coordinate, 0], [5, 5, 0]], np.float32)
    assert not render_image([Surface(vertices, np.array([[0, 1, 2]], np.int32))]).any()


def test_depth_test_is_independent_of_drawing_order():
    near, far = make_plane(0, color=(1, 0, 0)), make_plane(1, color=(0, 1, 0))
    assert render_image([near, far])[:, 5, 5].tolist() == render_image([far, near])[:, 5, 5].tolist() == [255, 0, 0]


def test_box_casts_shadow_away_from_light():
    surfaces = [make_plane(0), Surface(*build_box((0, 0, -0.5), (0.3, 0.6, 0.1)))]
    light = PointLight((-20, 0, -20), (1, 1, 1), casts_shadows=True)
    row = render_image(surfaces, Lighting([light], (0, 0, 0)))[0, HEIGHT // 2]
    unshadowed = render_image(surfaces, Lighting([light._replace(casts_shadows=False)], (0, 0, 0)))[0, HEIGHT // 2]
    assert row[20] == 0
    assert unshadowed[20] > 200
    assert (row[:16] == unshadowed[:16]).all()


def test_antialiasing_affects_only_depth_edges():
    surfaces = [make_plane(1, color=0.0), Surface(*build_box((0, 0, 0), (1, 1, 0.1)))]
    aliased, antialiased = render_image(surfaces), render_image(surfaces, antialias=True)
    assert set(aliased.ravel()) == {0, 255}
    assert 0 < antialiased[0, HEIGHT // 2, 6] < antialiased[0, HEIGHT // 2, 7] < 255
    assert (antialiased[:, 7:12, 10:17] == 255).all()
    assert (render_image([replace(surfaces[0], color=0.25)], antialias=True) == 128).all()


def test_box_normals_point_outward():
    vertices, triangles = build_box((0, 0, 0), (1, 2, 3))
    assert ((compute_vertex_normals(vertices, triangles) * vertices).sum(axis=1) > 0).all()


@given(st.floats(-85, 85), st.floats(-85, 85))
def test_yaw_and_pitch_round_trip_through_rotation_matrix(yaw, pitch):
    assert compute_yaw_and_pitch(build_rotation_matrix(yaw, pitch)) == pytest.approx((yaw, pitch), abs=1e-3)
