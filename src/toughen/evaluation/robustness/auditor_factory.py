"""Build an `Auditor` for a test set, and fit the faces that it renders."""

from toughen.core.errors import ToughenError
from toughen.core.progress import logger
from toughen.datasets.image_set import ImageSet
from toughen.datasets.scanning import Sample
from toughen.evaluation.robustness.auditor import Auditor
from toughen.evaluation.robustness.budget import MAX_FACE_COUNT
from toughen.evaluation.robustness.cifar10c import Cifar10C
from toughen.ood.detector import Loader


def build_auditor(test: ImageSet | Loader, include_faces: bool, cifar10_c: Cifar10C | None = None) -> Auditor:
    """Build the auditor for a test set.

    Args:
        test: The labeled test images.
        include_faces: Whether to also render the test faces with other poses, lighting and occlusion.
        cifar10_c: The CIFAR-10-C files to use instead of generated corruptions.

    Returns:
        An auditor that can be applied to several models.

    Raises:
        ToughenError: If `include_faces` is set and `test` is a loader. Fitting a face needs its original file.
    """
    if not include_faces:
        return Auditor(test, None, cifar10_c)
    if not isinstance(test, ImageSet):
        raise ToughenError(
            "faces=True needs image files, but test is a loader. Pass a directory, with size= for your own model."
        )
    return Auditor(test, _fit_faces(test), cifar10_c)


def _fit_faces(test: ImageSet) -> ImageSet | None:
    """Return up to MAX_FACE_COUNT test images with fitted faces, or None if no face is found."""
    from toughen.render.faces.face import Face

    candidates = test.sample(2 * MAX_FACE_COUNT)
    samples = [
        Sample(candidates.get_path(index), test.classes[label])
        for index, label in enumerate(candidates.labels.tolist())
    ]
    images = ImageSet.read(samples, test.preprocessing, "Fitting test faces", test.classes, fit_subject=Face.fit_file)
    has_face = images.entries["has_subject"]
    if not has_face.any():
        logger.warning("Found no face in the test images, so the audit skips pose, lighting and occlusion.")
        return None
    return images.select(has_face).sample(MAX_FACE_COUNT)
