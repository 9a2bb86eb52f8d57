"""The interface through which synthesis renders a face, a mesh or a cut-out."""

from typing import NamedTuple, Protocol, Self

from PIL import Image
from torch import Tensor

from toughen.preprocessing import PreparedImage
from toughen.render.scene import Scene
from toughen.render.scene_ranges import SceneRanges
from toughen.runtime.image_tensors import Preprocessing


class SceneAssets(NamedTuple):
    """Other items of the dataset that a scene may use. The manifest records the file of each.

    Attributes:
        donor: A subject of any class. Set if the scene has `surroundings`.
        twin: Another subject of the same class. Set if the scene has `blend`.
        background: The background image.
    """

    donor: Subject | None = None
    twin: Subject | None = None
    background: Image.Image | None = None


class Subject(Protocol):
    """A renderable model of the content of one file."""

    @classmethod
    def fit_file(cls, path: str, preprocessing: Preprocessing, prepared: PreparedImage | None = None) -> Self | None:
        """Fit a subject to a file.

        Args:
            path: The image or mesh file.
            preprocessing: The size and crop of the renders.
            prepared: The result of `preprocessing` for this file, if it is already computed.

        Returns:
            The subject, or None if the file contains no subject of this type.
        """

    @property
    def pose(self) -> tuple[float, float]:
        """The yaw and pitch of the subject in its file, in degrees."""

    def ranges(self, class_size: int) -> SceneRanges:
        """Return the ranges from which to sample the next scene, for a class of `class_size` files."""

    def render_sample(self, scene: Scene, preprocessing: Preprocessing, assets: SceneAssets) -> Tensor:
        """Render one training image.

        Args:
            scene: The parameters of the render.
            preprocessing: The render has the size and crop that this gives a real image.
            assets: The donor, twin and background that `scene` may use.

        Returns:
            uint8 (3, size, size).
        """
