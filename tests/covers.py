"""Full-bleed templates, and photos of them that none of the renderer's code makes."""

import skimage.data
from PIL import Image, ImageOps


def make_cover(name):
    """Return one of scikit-image's photos as a cover."""
    return ImageOps.fit(Image.fromarray(getattr(skimage.data, name)()).convert("RGB"), (220, 300))


def place_in_scene(cover):
    """Return a dim 320 × 300 photo in which `cover` lies askew on gravel."""
    scene = Image.fromarray(skimage.data.gravel()).convert("RGB").crop((0, 0, 320, 300))
    tilted = cover.convert("RGBA").resize((176, 240)).rotate(14, Image.Resampling.BICUBIC, expand=True)
    scene.paste(tilted, (45, 12), tilted)
    return scene.point(lambda level: level * 0.8)
