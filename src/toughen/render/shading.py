"""Per-pixel shading: texturing, Blinn-Phong lighting, shadow mapping and alpha blending.

Visible pixels are processed in blocks. A block is a structure of arrays in one flat buffer, with `STRIDE` values per
quantity. The offsets are compile-time constants, which lets LLVM vectorize each loop in this module.
"""

import math

import numpy as np
from numpy import float32, int32, uint32, uint64

from toughen.core.jit import compile_inlined_kernel, compile_kernel
from toughen.core.simd import NARROW_WIDTH, make_lane_indices, store_vector
from toughen.render.rasterizer import NO_TRIANGLE

BLOCK_SIZE = 440
STRIDE = BLOCK_SIZE + NARROW_WIDTH
ATTRIBUTE_COUNT = 14
# Block offsets of the attributes that are interpolated from the vertices, in the order of `Surface.pack_attributes`.
X, Y, Z, NX, NY, NZ, U, V, RED, GREEN, BLUE, ALPHA, GLOSS, LIGHTING_WEIGHT = range(0, ATTRIBUTE_COUNT * STRIDE, STRIDE)
# Block offsets of the values that are computed per pixel. DIFFUSE and SPECULAR hold three channels each, and CORNERS
# four texels. SAMPLE holds the latest result from a texture or a shadow map.
DIFFUSE, SPECULAR, SAMPLE, TEXEL_X, TEXEL_Y, LIGHT_DEPTH, CORNERS, BLOCK_END = (
    (ATTRIBUTE_COUNT + slot) * STRIDE for slot in (0, 3, 6, 7, 8, 9, 10, 14)
)
# Columns of the light table.
LIGHT_POSITION, LIGHT_COLOR, SHADOW_MAP_INDEX = 0, 3, 6

# Computing a triangle's gradients takes as long as finding the triangles of this many pixels.
_PIXELS_PER_GRADIENT = 20

ZERO, HALF, ONE, EPSILON, WHITE = map(float32, (0, 0.5, 1, 1e-12, 255))
# In shadow-map texels: the offset of a point along its normal, and the depth range over which a shadow fades in.
SHADOW_NORMAL_BIAS, SHADOW_FADE_DEPTH = float32(1.5), float32(2)


@compile_kernel
def shade_pixels(
    framebuffer: np.ndarray,
    triangle_ids: np.ndarray,
    points: np.ndarray,
    triangles: np.ndarray,
    attributes: np.ndarray,
    texture: np.ndarray,
    multiply_blend: bool,
    ambient: np.ndarray,
    lights: np.ndarray,
    shadow_maps: np.ndarray,
    shadow_views: np.ndarray,
    exposure: float,
) -> None:
    """Shade each pixel that one surface covers, and blend it into `framebuffer`.

    Args:
        framebuffer: int32 (H, W), packed as by `pack_texture` and updated in place.
        triangle_ids: int32 (H, W): the visible triangle at each pixel, or `NO_TRIANGLE`.
        points: The projected vertices, float32 (V, 3).
        triangles: int32 (T, 3) vertex indices.
        attributes: The result of `Surface.pack_attributes`.
        texture: A result of `pack_texture`.
        multiply_blend: Whether the surface multiplies `framebuffer` instead of covering it.
        ambient: Linear RGB, float32 (3,).
        lights: float32 (L, 7): position, linear RGB, and the index into `shadow_maps` or -1.
        shadow_maps: Depths, float32 (S, size, size).
        shadow_views: Affine transforms (S, 3, 4) from the world to each shadow map, in texels.
        exposure: A factor on the linear color.
    """
    height, width = triangle_ids.shape
    gradient_rows, gradients = _compute_attribute_gradients(triangle_ids, points, triangles, attributes)
    is_white = texture.size == 4 and (texture == -1).all()
    block = np.zeros(BLOCK_END, float32)
    pixel_indices = np.empty(STRIDE, uint32)
    texels = np.empty(4 * STRIDE, int32)
    flat_framebuffer = framebuffer.reshape(-1)
    # Zero, but not as a literal, for which numba would compile a second specialization of every callee.
    count = len(pixel_indices) - STRIDE
    # The extra row flushes the last block.
    for row in range(height + 1):
        column = 0 if row == height or _has_triangle(triangle_ids[row]) else width
        while column < width:
            if count > BLOCK_SIZE - NARROW_WIDTH or row == height:
                if not is_white:
                    _apply_texture(block, count, texture, texels)
                accumulate_lighting(block, count, ambient, lights, shadow_maps, shadow_views)
                _blend_block(flat_framebuffer, block, count, pixel_indices, texels, float32(exposure), multiply_blend)
                count = 0
                if row == height:
                    return
            triangle = triangle_ids[uint64(row), uint64(column)]
            if triangle == NO_TRIANGLE:
                while column < width and triangle_ids[uint64(row), uint64(column)] == NO_TRIANGLE:
                    column += 1
                continue
            run_length, max_run_length = 1, min(NARROW_WIDTH, width - column)
            while run_length < max_run_length and triangle_ids[uint64(row), uint64(column + run_length)] == triangle:
                run_length += 1
            gradient_row = uint64(gradient_rows[uint64(triangle + 1)])
            vertex = uint64(triangles[uint64(triangle), 0])
            x, y = float32(column) + HALF - points[vertex, 0], float32(row) + HALF - points[vertex, 1]
            for attribute in range(ATTRIBUTE_COUNT):
                x_slope = gradients[gradient_row, attribute]
                y_slope = gradients[gradient_row, ATTRIBUTE_COUNT + attribute]
                start = attributes[vertex, attribute] + x_slope * x + y_slope * y
                store_vector(start + x_slope * make_lane_indices(), block, attribute * STRIDE + count)
            for lane in range(NARROW_WIDTH):
                pixel_indices[uint64(count + lane)] = row * width + column + lane
            count += run_length
            column += run_length


@compile_kernel
def _has_triangle(triangle_ids: np.ndarray) -> bool:
    max_id = int32(NO_TRIANGLE)
    for column in range(len(triangle_ids)):
        max_id = max(max_id, triangle_ids[column])
    return max_id != NO_TRIANGLE


@compile_kernel
def _compute_attribute_gradients(
    triangle_ids: np.ndarray, points: np.ndarray, triangles: np.ndarray, attributes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the screen-space gradients of the attributes of at least the visible triangles.

    Returns:
        `gradient_rows` and `gradients`, where `gradients[gradient_rows[t + 1]]` belongs to triangle t. A row holds
        every attribute's change per pixel in x, then every attribute's change per pixel in y.
    """
    gradient_rows = np.zeros(len(triangles) + 1, int32)
    if len(triangles) * _PIXELS_PER_GRADIENT < triangle_ids.size:
        gradient_rows[:] = 1
    else:
        for row in triangle_ids:
            if _has_triangle(row):
                for column in range(len(row)):
                    gradient_rows[uint64(row[column] + 1)] = 1
    visible_triangles = np.flatnonzero(gradient_rows[1:])
    gradients = np.empty((len(visible_triangles), 2 * ATTRIBUTE_COUNT), float32)
    for gradient_row, triangle in enumerate(visible_triangles):
        gradient_rows[triangle + 1] = gradient_row
        a, b, c = uint64(triangles[triangle, 0]), uint64(triangles[triangle, 1]), uint64(triangles[triangle, 2])
        bx, by = points[b, 0] - points[a, 0], points[b, 1] - points[a, 1]
        cx, cy = points[c, 0] - points[a, 0], points[c, 1] - points[a, 1]
        area = bx * cy - cx * by
        scale = ONE / area if abs(area) > EPSILON else ZERO
        for attribute in range(ATTRIBUTE_COUNT):
            delta_b = (attributes[b, attribute] - attributes[a, attribute]) * scale
            delta_c = (attributes[c, attribute] - attributes[a, attribute]) * scale
            gradients[gradient_row, attribute] = delta_b * cy - delta_c * by
            gradients[gradient_row, ATTRIBUTE_COUNT + attribute] = delta_c * bx - delta_b * cx
    return gradient_rows, gradients


@compile_kernel
def fetch_corners(block: np.ndarray, count: int, image: np.ndarray, corners: np.ndarray) -> None:
    """Read the four texels around each (TEXEL_X, TEXEL_Y), and replace those coordinates by interpolation weights."""
    height, width = image.shape
    flat_image, texel_indices = image.reshape(-1), np.empty(count, uint32)
    max_x, max_y = float32((width - 1) * 0.999999), float32((height - 1) * 0.999999)
    for i in range(count):
        x = min(max(block[TEXEL_X + i] - HALF, ZERO), max_x)
        y = min(max(block[TEXEL_Y + i] - HALF, ZERO), max_y)
        block[TEXEL_X + i], block[TEXEL_Y + i] = x - np.floor(x), y - np.floor(y)
        texel_indices[i] = int32(y) * int32(width) + int32(x)
    for i in range(count):
        upper = uint64(texel_indices[i])
        lower = upper + uint64(width)
        corners[i], corners[STRIDE + i] = flat_image[upper], flat_image[upper + uint64(1)]
        corners[2 * STRIDE + i], corners[3 * STRIDE + i] = flat_image[lower], flat_image[lower + uint64(1)]


@compile_kernel
def _interpolate_bilinear(
    a: float32, b: float32, c: float32, d: float32, x_weight: float32, y_weight: float32
) -> float32:
    """Interpolate between the upper corners `a` and `b` and the lower corners `c` and `d`."""
    upper, lower = a + (b - a) * x_weight, c + (d - c) * x_weight
    return upper + (lower - upper) * y_weight


@compile_kernel
def _unpack_channel(texel: int32, shift: int) -> float32:
    return float32(int32((texel >> shift) & 255))


@compile_inlined_kernel
def interpolate_channel(block: np.ndarray, texels: np.ndarray, i: int, shift: int) -> float32:
    """Return the level, from 0 to 255, of the channel at bit `shift` for pixel `i`, after `fetch_corners`."""
    a, b = _unpack_channel(texels[i], shift), _unpack_channel(texels[STRIDE + i], shift)
    c, d = _unpack_channel(texels[2 * STRIDE + i], shift), _unpack_channel(texels[3 * STRIDE + i], shift)
    return _interpolate_bilinear(a, b, c, d, block[TEXEL_X + i], block[TEXEL_Y + i])


@compile_kernel
def _apply_texture(block: np.ndarray, count: int, texture: np.ndarray, texels: np.ndarray) -> None:
    """Multiply RED, GREEN, BLUE and ALPHA by `texture` at (U, V). `texels` is a scratch buffer."""
    height, width = float32(texture.shape[0]), float32(texture.shape[1])
    for i in range(count):
        block[TEXEL_X + i], block[TEXEL_Y + i] = block[U + i] * width, block[V + i] * height
    fetch_corners(block, count, texture, texels)
    for channel in range(4):
        shift, values = 8 * channel, block[RED + channel * STRIDE :]
        for i in range(count):
            block[SAMPLE + i] = interpolate_channel(block, texels, i, shift) * (ONE / WHITE)
        for i in range(count):
            # Squaring converts the color channels to linear. Alpha is linear already.
            values[i] *= block[SAMPLE + i] * (block[SAMPLE + i] if channel < 3 else ONE)


@compile_kernel
def accumulate_lighting(
    block: np.ndarray,
    count: int,
    ambient: np.ndarray,
    lights: np.ndarray,
    shadow_maps: np.ndarray,
    shadow_views: np.ndarray,
) -> None:
    """Write ambient plus Lambertian light to DIFFUSE, and Blinn-Phong highlights with exponent 32 to SPECULAR."""
    ambient_light = ambient[0], ambient[1], ambient[2]
    for i in range(count):
        nx, ny, nz = block[NX + i], block[NY + i], block[NZ + i]
        scale = ONE / math.sqrt(nx * nx + ny * ny + nz * nz + EPSILON)
        block[NX + i], block[NY + i], block[NZ + i] = nx * scale, ny * scale, nz * scale
        block[DIFFUSE + i], block[DIFFUSE + STRIDE + i], block[DIFFUSE + 2 * STRIDE + i] = ambient_light
        block[SPECULAR + i] = block[SPECULAR + STRIDE + i] = block[SPECULAR + 2 * STRIDE + i] = ZERO
    for light in lights:
        if light[SHADOW_MAP_INDEX] >= 0:
            map_index = int(light[SHADOW_MAP_INDEX])
            _sample_shadow_map(block, count, shadow_maps[map_index], shadow_views[map_index])
        else:
            block[SAMPLE : SAMPLE + count] = ONE
        light_x, light_y, light_z = light[LIGHT_POSITION], light[LIGHT_POSITION + 1], light[LIGHT_POSITION + 2]
        red, green, blue = light[LIGHT_COLOR], light[LIGHT_COLOR + 1], light[LIGHT_COLOR + 2]
        for i in range(count):
            x, y, z = light_x - block[X + i], light_y - block[Y + i], light_z - block[Z + i]
            scale = ONE / math.sqrt(x * x + y * y + z * z + EPSILON)
            cosine = (x * block[NX + i] + y * block[NY + i] + z * block[NZ + i]) * scale
            # The dot product of the normal with the half vector between the light and the camera, which is along −z.
            specular = (cosine - block[NZ + i]) / math.sqrt(max(float32(2) * (ONE - z * scale), float32(1e-3)))
            specular = min(max(specular, ZERO), ONE)
            for _ in range(5):
                specular *= specular
            diffuse = max(cosine, ZERO) * block[SAMPLE + i]
            specular *= min(float32(4) * diffuse, ONE)
            block[DIFFUSE + i] += red * diffuse
            block[DIFFUSE + STRIDE + i] += green * diffuse
            block[DIFFUSE + 2 * STRIDE + i] += blue * diffuse
            block[SPECULAR + i] += red * specular
            block[SPECULAR + STRIDE + i] += green * specular
            block[SPECULAR + 2 * STRIDE + i] += blue * specular


@compile_kernel
def _sample_shadow_map(block: np.ndarray, count: int, shadow_map: np.ndarray, view: np.ndarray) -> None:
    """Write each pixel's unoccluded fraction of the light to SAMPLE. `view` maps the world to `shadow_map` texels."""
    bias = SHADOW_NORMAL_BIAS / math.sqrt(view[0, 0] ** 2 + view[0, 1] ** 2 + view[0, 2] ** 2)
    xx, xy, xz, x0 = view[0, 0], view[0, 1], view[0, 2], view[0, 3]
    yx, yy, yz, y0 = view[1, 0], view[1, 1], view[1, 2], view[1, 3]
    zx, zy, zz, z0 = view[2, 0], view[2, 1], view[2, 2], view[2, 3]
    for i in range(count):
        x = block[X + i] + bias * block[NX + i]
        y = block[Y + i] + bias * block[NY + i]
        z = block[Z + i] + bias * block[NZ + i]
        block[TEXEL_X + i], block[TEXEL_Y + i] = xx * x + xy * y + xz * z + x0, yx * x + yy * y + yz * z + y0
        block[LIGHT_DEPTH + i] = zx * x + zy * y + zz * z + z0
    fetch_corners(block, count, shadow_map, block[CORNERS:])
    for i in range(count):
        for corner in range(CORNERS, BLOCK_END, STRIDE):
            visibility = ONE + (block[corner + i] - block[LIGHT_DEPTH + i]) / SHADOW_FADE_DEPTH
            block[corner + i] = min(max(visibility, ZERO), ONE)
        a, b = block[CORNERS + i], block[CORNERS + STRIDE + i]
        c, d = block[CORNERS + 2 * STRIDE + i], block[CORNERS + 3 * STRIDE + i]
        block[SAMPLE + i] = _interpolate_bilinear(a, b, c, d, block[TEXEL_X + i], block[TEXEL_Y + i])


@compile_kernel
def _blend_block(
    framebuffer: np.ndarray,
    block: np.ndarray,
    count: int,
    pixel_indices: np.ndarray,
    pixels: np.ndarray,
    exposure: float32,
    multiply_blend: bool,
) -> None:
    """Encode the block's colors and alpha-blend them into the flat `framebuffer`. `pixels` is a scratch buffer."""
    for i in range(count):
        pixels[i] = framebuffer[pixel_indices[i]]
    for i in range(count):
        weight, gloss, alpha = block[LIGHTING_WEIGHT + i], block[GLOSS + i], min(max(block[ALPHA + i], ZERO), ONE)
        packed = int32(0)
        for channel in range(3):
            offset = channel * STRIDE + i
            albedo = block[RED + offset]
            illumination = ONE + weight * (block[DIFFUSE + offset] - ONE)
            linear = exposure * (albedo * illumination + gloss * block[SPECULAR + offset])
            destination = _unpack_channel(pixels[i], 8 * channel)
            encoded = math.sqrt(min(max(albedo if multiply_blend else linear, ZERO), ONE))
            source = encoded * (destination if multiply_blend else WHITE)
            packed = int32(packed | int32(destination + (source - destination) * alpha + HALF) << 8 * channel)
        pixels[i] = packed
    for i in range(count):
        framebuffer[pixel_indices[i]] = pixels[i]
