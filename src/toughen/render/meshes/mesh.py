"""`Mesh`: a renderable 3D model that is loaded from an OBJ, glTF, PLY, STL or 3MF file."""

import colorsys
import functools
import math
import random
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFilter

from toughen.core.atomic_files import PathLike
from toughen.core.errors import ToughenError, require_range
from toughen.core.jit import compile_kernel
from toughen.imaging.decode import ImageSource, open_image
from toughen.preprocessing import PreparedImage
from toughen.render.composition.backgrounds import pack_background, sample_square_crop
from toughen.render.composition.compositor import build_occluder, render_composite
from toughen.render.composition.mipmap import Mipmap
from toughen.render.composition.scene_object import SceneObject, require_uncropped
from toughen.render.lighting import build_lighting, compute_gloss
from toughen.render.meshes.mesh_loader import load_submeshes
from toughen.render.meshes.mesh_processing import MeshSurface, build_surfaces, simplify_surface
from toughen.render.meshes.resting_poses import find_resting_directions
from toughen.render.primitives import build_grid_mesh, build_rotation_matrix
from toughen.render.rasterizer import project_vertices
from toughen.render.renderer import render_surfaces
from toughen.render.scene import Scene
from toughen.render.scene_rendering import MAX_RENDER_SIZE, RenderInputs, render_scenes
from toughen.render.subject import SceneAssets
from toughen.render.surface import Surface, pack_texture, unpack_texture
from toughen.runtime.image_tensors import Preprocessing

# In object diameters. It is typical of a hand-held phone.
CAMERA_DISTANCE = 2.5
# Samples per pixel along each axis. The triangles and texels of a scan are smaller than a pixel.
SUPERSAMPLING = 2
TEXELS_PER_PIXEL = 5
CLUTTER_IMAGE_SIZE = 96
MAX_CLUTTER_SHAPE_COUNT = 24
# In a scene with a placement, the mesh is simplified until its triangles are about this many pixels wide.
TARGET_TRIANGLE_PIXELS = 3


@dataclass(eq=False)
class Mesh(SceneObject):
    """A textured 3D model, such as a scan. Create one with `from_file`.

    Attributes:
        surfaces: One surface per material, centered on the origin and scaled to a diameter of 1.
        assets: The case-folded names of the material and texture files that the mesh file references.
    """

    surfaces: list[MeshSurface]
    assets: set[str]
    _surfaces_by_grid_size: dict[int, list[Surface]] = field(default_factory=dict, repr=False)

    shape = "scan"
    extent = 0.75, 0.75
    max_rotation = 180.0

    @functools.cached_property
    def resting_directions(self) -> np.ndarray:
        """The unit vectors (N, 3) that point down when the mesh rests on a level surface."""
        return find_resting_directions(np.concatenate([surface.vertices for surface in self.surfaces]))

    @classmethod
    def from_file(cls, path: PathLike, size: int = 224) -> Mesh:
        """Load a mesh file.

        Args:
            path: An OBJ, glTF, GLB, PLY, STL or 3MF file. Its materials and textures must be in its directory or below.
            size: The render size, from 1 to 4096 pixels, for which the textures are downsampled.

        Returns:
            The mesh, with the file's +y axis up and its +z axis toward the camera.

        Raises:
            ToughenError: `size` is out of range, or the file or one of its assets is missing, corrupt, unsupported
                or without a surface.
        """
        require_range("a size", size, 1, MAX_RENDER_SIZE)
        submeshes, asset_names = load_submeshes(Path(path))
        surfaces = list(build_surfaces(submeshes, max(256, TEXELS_PER_PIXEL * size)))
        if not any(np.any(surface.normals) for surface in surfaces):
            raise ToughenError(f"{path} has no surface: all of its triangles are points or lines. Export it again.")
        return cls(surfaces, asset_names)

    @classmethod
    def fit_file(cls, path: str, preprocessing: Preprocessing, prepared: PreparedImage | None = None) -> Mesh:
        """Load a mesh file for training. Implements `Subject.fit_file`.

        Args:
            path: The mesh file.
            preprocessing: Gives the render size. Its `crop` must be "none".
            prepared: Ignored, since a mesh file is not an image.

        Returns:
            The mesh.

        Raises:
            ToughenError: `preprocessing` crops to a face, or `from_file` cannot load the file.
        """
        require_uncropped(preprocessing)
        return cls.from_file(path, preprocessing.size)

    def render_sample(self, scene: Scene, preprocessing: Preprocessing, assets: SceneAssets) -> torch.Tensor:
        """Render one training sample. Implements `Subject.render_sample`.

        Args:
            scene: The scene parameters.
            preprocessing: Gives the render size.
            assets: The background image and the distractor object, if any.

        Returns:
            uint8 RGB (3, size, size).
        """
        return self.render(scene, preprocessing.size, assets.background, cast(SceneObject | None, assets.donor))[0]

    def render(
        self,
        scenes: Scene | Iterable[Scene],
        size: int = 120,
        background: ImageSource | None = None,
        donor: SceneObject | None = None,
    ) -> torch.Tensor:
        """Render the mesh in each scene, in parallel on all cores. The result is deterministic.

        Args:
            scenes: One scene or several. A scene with a `placement` shows the mesh in that layout.
            size: The width and height of each image, from 1 to 4096 pixels.
            background: An image from which each scene takes a random crop. By default, each scene's seed generates
                a background.
            donor: The `Mesh` or `Cutout` that is drawn as distractors in scenes with a `placement`.

        Returns:
            uint8 RGB (scene count, 3, size, size).

        Raises:
            ToughenError: `size` is out of range, or `background` cannot be read.
        """
        background_image = None if background is None else open_image(background, min_size=size)
        texture = pack_background(background_image)

        def render_scene(scene: Scene, output: np.ndarray) -> None:
            if scene.placement:
                render_composite(self, scene, output, texture, donor)
                return
            render_size = SUPERSAMPLING * size
            supersampled = np.empty((3, render_size, render_size), np.uint8)
            inputs = self.build_render_inputs(scene, render_size, background_image)
            render_surfaces(*inputs, supersampled, antialias=False)
            output[:] = [Image.fromarray(channel).reduce(SUPERSAMPLING) for channel in supersampled]

        return render_scenes(scenes, size, render_scene)

    def get_surfaces(self, pixel_size: float, variation: float, rng: random.Random) -> list[Surface]:
        """Return the mesh at a cached level of detail. Implements `SceneObject.get_surfaces`.

        Args:
            pixel_size: The diameter of the mesh in the render, in pixels.
            variation: Ignored, since a mesh has no variations.
            rng: Ignored.

        Returns:
            The simplified surfaces, with downsampled textures.
        """
        # Levels of detail are half an octave apart.
        half_octaves = round(2 * math.log2(max(pixel_size / TARGET_TRIANGLE_PIXELS, 8)))
        grid_size = round(2 ** (half_octaves / 2))
        if grid_size not in self._surfaces_by_grid_size:
            texture_size = 2 * TARGET_TRIANGLE_PIXELS * grid_size
            simplified_surfaces: list[Surface] = []
            for surface in self.surfaces:
                texture = Mipmap(unpack_texture(surface.texture)).get_level(texture_size)
                simplified_surfaces.append(replace(simplify_surface(surface, grid_size), texture=texture))
            self._surfaces_by_grid_size[grid_size] = simplified_surfaces
        return self._surfaces_by_grid_size[grid_size]

    def build_render_inputs(self, scene: Scene, size: int, background: Image.Image | None = None) -> RenderInputs:
        """Pose the mesh at full detail for a scene without a placement.

        Args:
            scene: The scene parameters.
            size: The width and height of the supersampled render, in pixels.
            background: An RGB image to crop the background from. By default one is generated from the scene's seed.

        Returns:
            The surfaces, view matrix and lighting for `render_surfaces`.
        """
        cos, sin = math.cos(math.radians(scene.roll)), math.sin(math.radians(scene.roll))
        roll_matrix = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]], np.float32)
        rotation = roll_matrix @ build_rotation_matrix(scene.yaw, scene.pitch)
        surfaces: list[Surface] = []
        for surface in self.surfaces:
            vertices, normals = _transform_vertices(surface.vertices, surface.normals, rotation)
            surfaces.append(replace(surface, vertices=vertices, normals=normals, gloss=compute_gloss(scene)))
        surfaces.append(_build_unlit_background(scene, size, background))
        if scene.cuboid:
            surfaces.append(build_occluder(scene.cuboid))
        view = size * np.array([[scene.zoom, 0, 0.5 + scene.shift[0]], [0, scene.zoom, 0.5 + scene.shift[1]]])
        return RenderInputs(surfaces, view, build_lighting(scene))


@compile_kernel
def _transform_vertices(vertices: np.ndarray, normals: Any, rotation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `vertices` rotated and in perspective, and `normals` rotated."""
    affine = np.hstack((rotation, np.zeros((3, 1), np.float32)))
    points = project_vertices(vertices, affine)
    for index in range(len(points)):
        perspective_scale = CAMERA_DISTANCE / (CAMERA_DISTANCE + points[index, 2])
        points[index, 0] *= perspective_scale
        points[index, 1] *= perspective_scale
    return points, project_vertices(normals, affine)


def _build_unlit_background(scene: Scene, size: int, background: Image.Image | None) -> Surface:
    """Return a quad that fills the frame, and that the scene's lights do not affect."""
    rng = random.Random(scene.seed)
    if background is None:
        image = _generate_clutter(rng)
    else:
        image = sample_square_crop(background, size // SUPERSAMPLING + 1, rng)
    corners = np.array([[(0, 0), (1, 0)], [(0, 1), (1, 1)]], np.float32)
    positions = np.dstack([(corners - 0.5 - scene.shift) / scene.zoom, np.ones((2, 2))])
    return Surface(
        *build_grid_mesh(positions),
        texture=pack_texture(image),
        uv=corners.reshape(4, 2),
        lighting_weight=0,
        casts_shadow=False,
    )


def _generate_clutter(rng: random.Random) -> Image.Image:
    """Return a dead-leaves image: overlapping shapes of decreasing size, with the edges and spectrum of a scene."""
    image = Image.new("RGB", (CLUTTER_IMAGE_SIZE, CLUTTER_IMAGE_SIZE))
    draw = ImageDraw.Draw(image)
    for shape_index in range(rng.randint(1, MAX_CLUTTER_SHAPE_COUNT)):
        color = colorsys.hsv_to_rgb(rng.random(), 0.7 * rng.random() ** 2, rng.uniform(0.1, 1))
        x, y = rng.uniform(0, CLUTTER_IMAGE_SIZE), rng.uniform(0, CLUTTER_IMAGE_SIZE)
        radius = 3 * CLUTTER_IMAGE_SIZE / (1 + 2 * shape_index)
        fill = tuple(round(255 * channel) for channel in color)
        draw.regular_polygon((x, y, radius), rng.choice((3, 4, 4, 24)), rng.uniform(0, 360), fill)
    return image.filter(ImageFilter.BoxBlur(rng.uniform(0.3, 2)))
