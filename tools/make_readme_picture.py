"""Draw the README's image from the demo's output: a template, its renders, and predictions on real images.

toughen demo --out toughen-demo && python tools/make_readme_picture.py toughen-demo docs/images/demo.png
"""

import sys
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw

import toughen

DIGITS = "267"
IMAGES_PER_DIGIT = 5
# In pixels.
TILE_SIZE = 72
GAP = 4
MARGIN = 28
HEADER_HEIGHT = 24
CAPTION_HEIGHT = 16
GREEN, RED = "#1a7f37", "#cf222e"


def draw_sheet(demo_directory: Path, renders_directory: Path) -> Image.Image:
    classifier = toughen.load(demo_directory / "run")
    toughen.synth(demo_directory / "data", renders_directory, "cutouts", count=IMAGES_PER_DIGIT, size=2 * TILE_SIZE)
    tile_stride = TILE_SIZE + GAP
    section_offsets = GAP, GAP + tile_stride + MARGIN, GAP + (IMAGES_PER_DIGIT + 1) * tile_stride + 2 * MARGIN
    sheet = Image.new(
        "RGB",
        (
            section_offsets[2] + IMAGES_PER_DIGIT * tile_stride,
            HEADER_HEIGHT + len(DIGITS) * (tile_stride + CAPTION_HEIGHT),
        ),
        "white",
    )
    draw = ImageDraw.Draw(sheet)
    for left, title in zip(
        section_offsets,
        ("In: a drawing", "toughen trains on its renders", "Out: labels for real handwriting"),
        strict=True,
    ):
        draw.text((left, 2), title, "black", font_size=15)

    def paste_tile(image: Image.Image, left: int, top: int) -> None:
        sheet.paste(image.resize((TILE_SIZE, TILE_SIZE)), (left, top))
        draw.rectangle((left, top, left + TILE_SIZE - 1, top + TILE_SIZE - 1), outline="lightgrey")

    for row, digit in enumerate(DIGITS):
        top = HEADER_HEIGHT + row * (tile_stride + CAPTION_HEIGHT)
        paste_tile(Image.open(demo_directory / "data" / "train" / digit / "drawing.png"), section_offsets[0], top)
        for column, render_path in enumerate(sorted((renders_directory / digit).iterdir())):
            paste_tile(Image.open(render_path), section_offsets[1] + column * tile_stride, top)
        # The first test images are shown without selection, so that errors appear at their true rate.
        test_paths = sorted((demo_directory / "data" / "test" / digit).iterdir())[:IMAGES_PER_DIGIT]
        for column, prediction in enumerate(classifier.predict(test_paths)):
            left = section_offsets[2] + column * tile_stride
            paste_tile(Image.open(prediction["path"]), left, top)
            caption = "unknown" if prediction["unknown"] else prediction["label"]
            text_color = GREEN if caption == digit else RED
            draw.text((left + TILE_SIZE / 2, top + TILE_SIZE + 1), caption, text_color, anchor="ma", font_size=15)
    return sheet


def main() -> None:
    demo_directory, output_path = map(Path, sys.argv[1:])
    with tempfile.TemporaryDirectory() as renders_directory:
        draw_sheet(demo_directory, Path(renders_directory)).save(output_path, optimize=True)


if __name__ == "__main__":
    main()
