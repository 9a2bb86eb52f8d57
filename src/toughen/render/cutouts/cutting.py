"""The decision of what the object in a template is: a separable object, a logo's ink, or the whole image."""

from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage
from skimage.morphology import convex_hull_image

from toughen.imaging.decode import ImageSource
from toughen.render.cutouts import matting
from toughen.render.cutouts.borders import Box, find_frame_interior, is_light_gray
from toughen.render.cutouts.shape_estimation import MAX_COUNTER_COUNT, guess_shape, has_uniform_colors
from toughen.render.cutouts.studio_effects import erase_reflection, remove_drop_shadow
from toughen.render.cutouts.template import (
    BACKGROUND_TOLERANCE,
    FOREGROUND_THRESHOLD,
    FULL_REGION,
    MIN_VISIBLE_ALPHA,
    Region,
    Template,
    TemplateReader,
    classify_appearance,
    erase_corner_labels,
    find_tight_background,
    fit_background,
)

# An object below this fraction of the requested size is decoded again at a higher resolution.
MIN_OBJECT_SIZE_FRACTION = 0.875
# Then this fraction of its size is kept around it, and the image grows by at most this factor.
CROP_MARGIN_FRACTION = 0.12
MAX_UPSCALING = 3
# Content that spans this fraction of both the width and the height is cropped tightly.
MIN_TIGHT_SPAN = 0.9
# This many small components next to the main one are text.
MIN_LETTER_COUNT = 4
MIN_COMPONENT_PIXELS = 6
# The maximum half height of a title, as a fraction of the image size.
MAX_STROKE_RADIUS_FRACTION = 0.045
# In a drawing, this many colors, each with this tolerance in gray levels, cover this fraction of the strokes.
INK_COLOR_COUNT = 4
INK_TOLERANCE = 18
MIN_INK_COVERAGE = 0.8
# A component whose filled area exceeds this fraction of the convex hull of all content is a plate, as of a sign.
MIN_PLATE_FILL = 0.85
# In a drawn plate, more than this fraction of the pixels have exactly one color.
MIN_UNIFORM_PLATE_FRACTION = 0.15
# A cut-out that fills more than this fraction of its bounding box is a rectangle.
MIN_RECTANGLE_FILL = 0.97
# A closed line around nothing that covers less than this fraction of its filled area is a wire, not a plate.
MAX_WIRE_FILL = 0.2
# The convex hull of a tightly cropped package fills this fraction of the image at least.
MIN_TIGHT_HULL_FILL = 0.7


class Cut(NamedTuple):
    """One interpretation of a template.

    Attributes:
        image: The object as an RGBA image, cropped to its outline.
        shape: One of `SHAPES`.
    """

    image: Image.Image
    shape: str


def cut_template(source: ImageSource, size: int) -> list[Cut]:
    """Find the object in a template.

    Args:
        source: Any source that `open_image` accepts.
        size: The length in pixels that the object's longest side should have, if `source` has that resolution.

    Returns:
        The most likely cut, followed by another if the template is ambiguous. Nothing for a blank image.

    Raises:
        ToughenError: `source` cannot be decoded.
    """
    reader = TemplateReader(source)
    template = reader.read(size)
    if interior := find_frame_interior(*template):
        region = _convert_to_region(interior, template, FULL_REGION)
        cuts = _cut_region(reader, reader.read(size, region), region, size)
        # The outline of a playing card or a sign is part of it. Bars on two sides, or a frame around a photo, are not.
        is_letterboxed = region[0] == 0 or region[1] == 0
        if cuts and (is_letterboxed or (len(cuts) == 1 and cuts[0].shape in ("round", "boxy"))):
            return cuts
    return _cut_region(reader, template, FULL_REGION, size)


def _cut_region(reader: TemplateReader, template: Template, region: Region, size: int) -> list[Cut]:
    """Cut `template`, which shows `region`, at a resolution at which the object has about `size` pixels."""
    image_size = max(template.colors.shape[:2])
    if image_size < MIN_OBJECT_SIZE_FRACTION * size:
        return _cut_image(template)
    content_box = _find_content_box(template)
    if content_box and _get_box_size(content_box) < image_size / MAX_UPSCALING:
        margin = 2 + round(CROP_MARGIN_FRACTION * _get_box_size(content_box))
        rows, columns = (slice(max(0, span.start - margin), span.stop + margin) for span in content_box)
        region = _convert_to_region((rows, columns), template, region)
        template = reader.read(size, region)
    cuts = _cut_image(template)
    if not cuts or max(cuts[0].image.size) >= MIN_OBJECT_SIZE_FRACTION * size:
        return cuts
    larger = reader.read(round(size * min(size / max(cuts[0].image.size), MAX_UPSCALING)), region)
    return cuts if larger.colors.shape == template.colors.shape else _cut_image(larger) or cuts


def _cut_image(template: Template) -> list[Cut]:
    colors, alpha = template
    if alpha is not None:
        image = matting.extract_object(template)
        return [] if image is None else [Cut(image, "flat" if _is_transparent_drawing(image) else guess_shape(image))]
    if classify_appearance(template) == "blank":
        return []
    cleaned_colors = erase_corner_labels(colors)
    background = fit_background(cleaned_colors)
    if background is not None:
        return _cut_from_background(cleaned_colors, background, colors) or [_make_card(colors)]
    color = find_tight_background(colors)
    if color is None:
        return [_make_card(colors)]
    return _cut_from_background(colors, np.broadcast_to(color, colors.shape), colors) or [_make_card(colors)]


def _cut_from_background(colors: np.ndarray, background: np.ndarray, original_colors: np.ndarray) -> list[Cut]:
    """Return the cuts of an image with a known background, or nothing if the whole image is the object."""
    foreground = np.abs(colors - background).max(axis=2) > FOREGROUND_THRESHOLD
    labels = ndimage.label(ndimage.binary_fill_holes(foreground), np.ones((3, 3)))[0]
    areas = np.bincount(labels.ravel())
    areas[0] = 0
    if areas.max() < MIN_COMPONENT_PIXELS:
        return _cut_solid(colors, background) if areas.max() == 0 else []
    is_component = areas >= MIN_COMPONENT_PIXELS
    content, main = is_component[labels], labels == areas.argmax()
    spans = np.array([span.stop - span.start for span in _get_box(content)]) / content.shape
    is_studio = is_light_gray(np.median(background, axis=(0, 1)))
    strokes = content & ~main
    # Bold letters may touch each other, so a large area of thin strokes is text too.
    stroke_radius = max(1, round(MAX_STROKE_RADIUS_FRACTION * max(content.shape)))
    has_strokes = strokes.mean() > 0.01 and ndimage.binary_erosion(strokes, iterations=stroke_radius).mean() < 0.002
    has_text = is_component.sum() > MIN_LETTER_COUNT or (has_strokes and not is_studio)
    is_plate = main.sum() > MIN_PLATE_FILL * convex_hull_image(content).sum()
    is_drawing = _is_drawing(colors, background, foreground & content, bool(has_text))

    # Print on a colored or dark sheet is a cover, a label or a logo with its own background.
    if not is_studio and has_text and not is_plate and spans.max() > 0.5:
        return [_make_card(original_colors, "flat" if is_drawing else "card")]
    is_wire = (foreground & main).sum() < MAX_WIRE_FILL * main.sum() and not _has_inner_print(foreground, main)
    if is_wire and (is_drawing or np.median(np.abs(colors - background)[main]) < BACKGROUND_TOLERANCE / 2):
        return [Cut(matting.build_ink_image(colors, background, np.zeros_like(main)), "flat")]
    if is_drawing and (not is_plate or _is_glyph(colors, foreground, main)) and not _has_box_bands(labels, content):
        has_emblem = main.sum() > 0.6 * content.sum() and _has_inner_print(foreground, main)
        solid_mask = ndimage.binary_erosion(main, iterations=2) & has_emblem
        return [Cut(matting.build_ink_image(colors, background, solid_mask), "flat")]
    if spans.min() >= MIN_TIGHT_SPAN and not is_drawing:
        return _cut_tight_shot(colors, background, is_studio)
    cuts = _cut_solid(colors, background)
    if cuts and is_drawing and is_plate:
        return [Cut(cuts[0].image, "flat")]
    if cuts and spans.max() > 0.99 and _is_rectangle(cuts[0].image):
        return [Cut(cuts[0].image, "card")]  # A cover between two bars.
    if cuts and has_text and not is_plate and _has_isolated_text(colors, background, main):
        # This is either a white cover or an object with a caption.
        is_page = max(content.shape) > 1.25 * min(content.shape) and spans.min() > 0.6
        card = _make_card(original_colors if is_page else original_colors[_get_box(content)])
        return [card, cuts[0]] if is_page else [cuts[0], card]
    return cuts


def _cut_solid(colors: np.ndarray, background: np.ndarray) -> list[Cut]:
    """Cut out the main object without its reflection, its shadow and the other objects beside it."""
    colors = erase_reflection(colors, background)
    mask = matting.segment_foreground(colors, background)
    if not mask.any():
        return []
    mask = remove_drop_shadow(mask, colors, background)
    masks = [mask]
    labels, label_count = ndimage.label(mask)
    if label_count > 1 and not _has_box_bands(labels, mask):
        main = labels == np.bincount(labels.ravel())[1:].argmax() + 1
        # The printed parts of a white package are connected by faint shading. Separate objects are not.
        faint_labels = ndimage.label(_find_faint_content(colors, background) | mask)[0]
        connected = mask & (faint_labels == faint_labels[main][0])
        if connected.sum() < mask.sum() and not (convex_hull_image(connected) & mask & ~connected).any():
            # A badge is small. Objects of a similar size may be copies, or a pair that belongs together.
            masks = [connected, mask] if connected.sum() < 0.7 * mask.sum() else [connected]
    masks[0] = matting.resolve_low_contrast_regions(masks[0], colors, background)
    images = [matting.build_masked_image(colors, mask) for mask in masks if mask.any()]
    return [Cut(image, guess_shape(image)) for image in images]


def _cut_tight_shot(colors: np.ndarray, background: np.ndarray, is_studio: bool) -> list[Cut]:
    """Cut out an object that fills the image. Where its edge is unclear, keep too much rather than too little."""
    distance = np.abs(colors - background).max(axis=2)
    mask = matting.remove_small_components(ndimage.binary_fill_holes(distance > 2 * BACKGROUND_TOLERANCE))
    hull = convex_hull_image(mask)
    is_symmetric = (hull & hull[:, ::-1]).sum() > 0.94 * hull.sum()
    if is_studio and is_symmetric and hull.mean() > MIN_TIGHT_HULL_FILL:
        is_solid = mask.sum() > 0.9 * hull.sum() and (distance[mask] < FOREGROUND_THRESHOLD).mean() < 0.05
        image = matting.build_masked_image(colors, mask if is_solid else hull)
        return [Cut(image, "card" if hull[_get_box(hull)].mean() > MIN_RECTANGLE_FILL else guess_shape(image))]
    is_separable = ndimage.label(mask)[1] == 1 and (distance[mask] < FOREGROUND_THRESHOLD).mean() < 0.08
    # Content that fills a corner is printed up to the edge of a package.
    if not is_separable or mask[[0, 0, -1, -1], [0, -1, 0, -1]].sum() > 1:
        return []
    cuts = _cut_solid(colors, background)[:1]
    return cuts if is_studio else [_make_card(colors), *cuts]


def _make_card(colors: np.ndarray, shape: str | None = None) -> Cut:
    image = Image.fromarray((colors + 0.5).clip(0, 255).astype(np.uint8)).convert("RGBA")
    if shape is None:
        # A uniform sheet does not make a drawing, so its color is left out.
        sheet_color = np.median(colors, axis=(0, 1))
        foreground = np.abs(colors - sheet_color).max(axis=2) > FOREGROUND_THRESHOLD
        is_drawing = guess_shape(image) == "flat" and _is_drawing(colors, sheet_color, foreground, has_text=True)
        shape = "flat" if is_drawing else "card"
    return Cut(image, shape)


def _is_drawing(colors: np.ndarray, background: np.ndarray, foreground: np.ndarray, has_text: bool) -> bool:
    """Return whether the `foreground` of `colors` consists of a few inks."""
    if not foreground.any():
        return False
    distance = np.abs(colors - background).max(axis=2)
    # The edges of thin strokes are blends, so only their centers are measured.
    stroke_colors = colors[foreground & (distance > 0.85 * ndimage.maximum_filter(distance, 5))]
    if len(stroke_colors) == 0:
        return False
    remaining_colors = stroke_colors
    for _ in range(INK_COLOR_COUNT):
        if len(remaining_colors):
            bins = remaining_colors.clip(0, 255).astype(int) // 16 @ (256, 16, 1)
            ink_color = remaining_colors[bins == np.bincount(bins).argmax()].mean(axis=0)
            remaining_colors = remaining_colors[np.abs(remaining_colors - ink_color).max(axis=1) > INK_TOLERANCE]
    coverage = 1 - len(remaining_colors) / len(stroke_colors)
    is_thin = ndimage.binary_erosion(foreground, iterations=4).sum() < 0.45 * foreground.sum()
    if is_thin and coverage > (MIN_INK_COVERAGE if has_text else 0.9):
        return True
    return coverage > MIN_INK_COVERAGE and has_uniform_colors(colors.clip(0, 255), foreground)


def _is_transparent_drawing(image: Image.Image) -> bool:
    """Return whether the RGBA `image` has as many parts as a word, or fine print on a perfectly uniform plate."""
    pixels = np.asarray(image, np.float32)
    colors, mask = pixels[..., :3], pixels[..., 3] > 127
    areas = np.bincount(ndimage.label(mask)[0].ravel())[1:]
    if (areas >= MIN_COMPONENT_PIXELS).sum() > MIN_LETTER_COUNT and areas.max() < 0.9 * areas.sum():
        return True
    if not mask.any():
        return False
    color_counts = np.unique_counts(colors[mask].astype(int) @ (65536, 256, 1))
    plate_color = np.array(list(int(color_counts.values[color_counts.counts.argmax()]).to_bytes(3)))
    foreground = mask & (np.abs(colors - plate_color).max(axis=2) > FOREGROUND_THRESHOLD)
    is_uniform = color_counts.counts.max() > MIN_UNIFORM_PLATE_FRACTION * mask.sum() and plate_color.min() < 255
    return bool(is_uniform and _is_drawing(colors, plate_color, foreground, has_text=True))


def _is_rectangle(image: Image.Image) -> bool:
    mask = np.asarray(image.getchannel("A")) > 127
    return bool(mask[_get_box(mask)].mean() > MIN_RECTANGLE_FILL)


def _has_inner_print(foreground: np.ndarray, outline: np.ndarray) -> bool:
    """Return whether the filled component `outline` encloses another component of `foreground`."""
    areas = np.bincount(ndimage.label(foreground & outline, np.ones((3, 3)))[0].ravel())[1:]
    return bool((areas >= 3 * MIN_COMPONENT_PIXELS).sum() > 1)


def _is_glyph(colors: np.ndarray, foreground: np.ndarray, outline: np.ndarray) -> bool:
    """Return whether the filled component `outline` is a bold character with counters, such as 6 or B.

    Unlike a plate, it has one ink, no print in its holes, and a notch in its outline.
    """
    ink = foreground & outline
    hole_labels = ndimage.label(outline & ~foreground)[0]
    hole_count = (np.bincount(hole_labels.ravel())[1:] >= MIN_COMPONENT_PIXELS).sum()
    if not 1 <= hole_count <= MAX_COUNTER_COUNT or _has_inner_print(foreground, outline):
        return False
    ink_distances = np.abs(colors[ink] - np.median(colors[ink], axis=0)).max(axis=1)
    notches = ndimage.binary_erosion(convex_hull_image(outline) & ~outline, iterations=2)
    return bool(notches.any() and (ink_distances <= INK_TOLERANCE).mean() > MIN_INK_COVERAGE)


def _has_box_bands(labels: np.ndarray, content: np.ndarray) -> bool:
    """Return whether two solid bands span the top and the bottom of `content`, as on a white box."""
    box = _get_box(content)
    band_height = max(2, (box[0].stop - box[0].start) // 20)
    bands = labels[box][1 : 1 + band_height], labels[box][-1 - band_height : -1]
    if min(band.size for band in bands) == 0:
        return False
    top_label, bottom_label = (int(np.median(band)) for band in bands)
    is_solid = (bands[0] == top_label).mean() > 0.9 and (bands[1] == bottom_label).mean() > 0.9
    return bool(is_solid and top_label and bottom_label and top_label != bottom_label)


def _has_isolated_text(colors: np.ndarray, background: np.ndarray, main: np.ndarray) -> bool:
    """Return whether letters lie on the bare background, away from the `main` component."""
    labels = ndimage.label(_find_faint_content(colors, background))[0]
    is_text = (np.abs(colors - background).max(axis=2) > 3 * FOREGROUND_THRESHOLD) & ~np.isin(labels, labels[main])
    areas = np.bincount(ndimage.label(is_text & ~convex_hull_image(main))[0].ravel())[1:]
    return bool((areas >= MIN_COMPONENT_PIXELS).sum() >= MIN_LETTER_COUNT)


def _find_faint_content(colors: np.ndarray, background: np.ndarray) -> np.ndarray:
    distance = np.abs(ndimage.gaussian_filter(colors - background, (1, 1, 0))).max(axis=2)
    return distance > BACKGROUND_TOLERANCE * 0.75


def _find_content_box(template: Template) -> Box | None:
    """Return the bounding box of all that is not transparent or light plain background, if there is any."""
    colors, alpha = template
    if alpha is not None:
        content = alpha > MIN_VISIBLE_ALPHA
    elif (background := fit_background(colors)) is not None:
        content = _find_faint_content(colors, background)
    else:
        return None
    return _get_box(content) if content.any() else None


def _get_box(mask: np.ndarray) -> Box:
    return ndimage.find_objects(mask.astype(np.uint8))[0]


def _get_box_size(box: Box) -> int:
    return max(span.stop - span.start for span in box)


def _convert_to_region(box: Box, template: Template, parent: Region) -> Region:
    """Return `box`, in the pixels of `template`, as a region of the image of which `template` shows `parent`."""
    height, width, _ = template.colors.shape
    left, right = np.interp((box[1].start, box[1].stop), (0, width), (parent[0], parent[2])).tolist()
    top, bottom = np.interp((box[0].start, box[0].stop), (0, height), (parent[1], parent[3])).tolist()
    return left, top, right, bottom
