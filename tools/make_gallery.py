"""Draw the documentation's image of every face effect, from NASA's public-domain portrait of Eileen Collins.

python tools/make_gallery.py docs/images/effects.jpg
python tools/make_gallery.py sheet.jpg IMAGE...      # or a contact sheet, with one row per image
"""

import sys

import skimage.data
from PIL import Image, ImageDraw

from toughen import Cuboid, Face, Hand, Light, Scene, Worn
from toughen.imaging.decode import to_pillow

TILE_SIZE = 128
CAPTION_HEIGHT = 18
COLUMN_COUNT = 7
WINDOW_LIGHT = Light((3, -1.5, -1.8), (0.1, 0.1, 1.1), shadows=True)
EFFECTS = {
    "the photo": Scene(),
    "yaw 30": Scene(yaw=30),
    "yaw -60": Scene(yaw=-60),
    "pitch 20": Scene(pitch=20),
    "roll, zoom, shift": Scene(roll=15, zoom=0.85, shift=(0.05, 0)),
    "own_shape 0": Scene(yaw=30, own_shape=0),
    "lights, with shadows": Scene(lights=(WINDOW_LIGHT,), ambient=0.28, unlight=1),
    "two lights": Scene(lights=(WINDOW_LIGHT, Light((-3, 1, -1), (0.6, 0.5, 0.9))), ambient=0.22, unlight=1),
    "unlight": Scene(unlight=1),
    "flash": Scene(flash=0.9, ambient=0.4),
    "exposure, gamma": Scene(exposure=-1, gamma=1.8),
    "glasses": Scene(glasses=Worn(), yaw=15),
    "sunglasses": Scene(sunglasses=Worn(), yaw=-15),
    "sunglasses, a variant": Scene(sunglasses=Worn((0.1, 0.5, 0.6), variant=4)),
    "mask": Scene(mask=Worn((0.55, 0.3, 0.88), variant=1), yaw=15),
    "mask, a variant": Scene(mask=Worn((0.63, 0.5, 0.25), variant=3), yaw=-20),
    "scarf": Scene(scarf=Worn((0.98, 0.7, 0.55), variant=1), zoom=0.85),
    "hand": Scene(hand=Hand((-0.15, 0.38), 55)),
    "cap": Scene(cap=Worn((0.6, 0.7, 0.5)), lights=(WINDOW_LIGHT,), ambient=0.65, zoom=0.85),
    "cuboid": Scene(cuboid=Cuboid(transparency=0.2), lights=(WINDOW_LIGHT,), ambient=0.65, yaw=-20),
    "shine": Scene(shine=1),
    "makeup": Scene(makeup=1),
    "age": Scene(age=1),
    "smile": Scene(smile=1),
    "open_mouth": Scene(open_mouth=1),
    "closed_eyes": Scene(closed_eyes=1),
    "surroundings": Scene(surroundings=1),
    "blend": Scene(blend=0.6),
    "tint, contrast": Scene(tint=(0.8, 1, 1.3), contrast=1.4),
    "saturation 0": Scene(saturation=0),
    "dim, auto_gain": Scene(exposure=-4, auto_gain=0.8, noise=0.02),
    "haze": Scene(haze=0.3),
    "motion_blur": Scene(motion_blur=0.05),
    "blur, noise": Scene(blur=0.01, noise=0.04),
    "resolution, jpeg": Scene(resolution=0.35, jpeg=30),
}


def make_donor_and_twin(face: Face) -> dict[str, Face]:
    """Return a donor and a twin that are fitted to renders of `face`, since only one portrait is available."""
    scenes = Scene(tint=(0.4, 0.8, 1.5), zoom=0.7), Scene(lights=(WINDOW_LIGHT,), ambient=0.45, makeup=1, zoom=0.7)
    return dict(zip(("donor", "twin"), map(Face.from_photo, face.render(scenes, 384)), strict=True))


def main() -> None:
    output_path, *image_paths = sys.argv[1:]
    faces = [Face.from_photo(source) for source in image_paths or [Image.fromarray(skimage.data.astronaut())]]
    tiles = [tile for face in faces for tile in face.render(EFFECTS.values(), TILE_SIZE, **make_donor_and_twin(face))]
    column_count = len(EFFECTS) if image_paths else COLUMN_COUNT
    sheet = Image.new(
        "RGB", (column_count * TILE_SIZE, len(tiles) // column_count * (TILE_SIZE + CAPTION_HEIGHT)), "white"
    )
    for index, (name, tile) in enumerate(zip(list(EFFECTS) * len(faces), tiles, strict=True)):
        left, top = index % column_count * TILE_SIZE, index // column_count * (TILE_SIZE + CAPTION_HEIGHT)
        sheet.paste(to_pillow(tile), (left, top))
        ImageDraw.Draw(sheet).text((left + 3, top + TILE_SIZE + 1), name, "black", font_size=12)
    sheet.save(output_path, quality=90)


if __name__ == "__main__":
    main()
