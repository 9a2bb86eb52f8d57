"""The distance between two fingerprints after registering one to the other with a similarity transform.

A motion is (x, y, zoom, rotation), with x and y in the normalized coordinates of `grid_sample`.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from toughen.datasets.near_duplicates.fingerprints import (
    LUMA_SIZE,
    blur_gaussian,
    decode_chroma,
    decode_luma,
    encode_fingerprints,
    normalize_items,
)

# In pixels of the luma thumbnail.
MAX_SHIFT = 5
# The norm of the zoom and the rotation in radians.
MAX_WARP = 0.25
REFINEMENT_STEP_COUNT = 4
# A pair with a lower correlation at its best integer shift is not registered.
MIN_CORRELATION = 0.4
# Root mean square, in levels of Cb and Cr. White balance drifts by less.
MAX_CHROMA_DIFFERENCE = 8.0
# In levels of the thumbnails. Resizing a photo, or saving it at JPEG quality 40, changes them by less than 2.
MAX_COPY_ERROR = 2.5
# The largest relative difference of two gradients that count as equal.
MAX_STATIC_ERROR = 0.2
CHUNK_SIZE = 256
# The wide search starts from each of these pairs of a zoom and a rotation in radians.
WIDE_INITIAL_WARPS = ((0.0, 0.0), (0.12, 0.0), (-0.11, 0.0), (0.0, 0.13), (0.0, -0.13))
WIDE_MAX_SHIFT = 9
# The fraction of the width that remains without the border, which a rotation or a shift may have filled with a color.
CENTER_FRACTION = 0.82


def compute_distances(
    fingerprints: np.ndarray, first: np.ndarray, second: np.ndarray, try_mirrored: np.ndarray | None = None
) -> np.ndarray:
    """Compute the distances of pairs of images.

    Args:
        fingerprints: uint8 (N, FINGERPRINT_LENGTH).
        first: (M,) indices into `fingerprints`.
        second: (M,) indices into `fingerprints`.
        try_mirrored: (M,) booleans. These pairs are also compared with one image mirrored.

    Returns:
        float32 (M,): 0 for identical images, and about 1 for unrelated ones.
    """

    def measure_pairs(first: np.ndarray, second: np.ndarray, flip_axes: list[int]) -> np.ndarray:
        distances = np.ones(len(first), np.float32)
        for start in range(0, len(first), CHUNK_SIZE):
            chunk = slice(start, start + CHUNK_SIZE)
            fixed, moving = fingerprints[first[chunk]], fingerprints[second[chunk]]
            moving_luma, moving_chroma = decode_luma(moving).flip(flip_axes), decode_chroma(moving).flip(flip_axes)
            distances[chunk] = _measure_batch(
                decode_luma(fixed), decode_chroma(fixed), moving_luma, moving_chroma
            ).numpy()
        return distances

    distances = measure_pairs(first, second, [])
    if try_mirrored is not None:
        mirrored_distances = measure_pairs(first[try_mirrored], second[try_mirrored], [-1])
        distances[try_mirrored] = np.minimum(distances[try_mirrored], mirrored_distances)
    return distances


def compute_wide_distances(fingerprints: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compute distances like `compute_distances`, over a wider range of motion and at several times the cost.

    Args:
        fingerprints: uint8 (N, FINGERPRINT_LENGTH).
        first: (M,) indices into `fingerprints`.
        second: (M,) indices into `fingerprints`.

    Returns:
        float32 (M,): the lower of the distances with and without the border of the images.
    """
    rows, pair_rows = np.unique(np.stack([first, second]), return_inverse=True)
    luma, chroma = decode_luma(fingerprints[rows]), decode_chroma(fingerprints[rows])
    crop = torch.tensor([0, 0, CENTER_FRACTION - 1, 0]).expand(len(rows), 4)
    center = _warp_planes(luma[:, None], crop)[:, 0], _warp_planes(chroma, crop)
    warps = torch.tensor([(0, 0, *warp) for warp in WIDE_INITIAL_WARPS])
    distances = torch.ones(len(first))
    for view_luma, view_chroma in (luma, chroma), center:
        detail = _apply_band_pass(view_luma)
        warped_details = [normalize_items(torch.mul(*_warp_luma(detail, warp.expand(len(rows), 4)))) for warp in warps]
        spectra = _compute_spectra(torch.stack(warped_details, dim=1), WIDE_MAX_SHIFT)
        for indices in torch.arange(len(first)).split(CHUNK_SIZE):
            fixed, moving = torch.from_numpy(pair_rows)[:, indices]
            correlations, shifts = _find_best_shift(spectra[fixed, :1], spectra[moving], WIDE_MAX_SHIFT)
            correlation, warp_indices = correlations.max(dim=1)
            motion = warps[warp_indices]
            motion[:, :2] = shifts[torch.arange(len(indices)), warp_indices]
            view_distances = _measure_batch(
                view_luma[fixed], view_chroma[fixed], view_luma[moving], view_chroma[moving], (correlation, motion)
            )
            distances[indices] = torch.minimum(distances[indices], view_distances)
    return distances.numpy()


def are_copies(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Test whether pairs of images are equal at every position, except for the error of compressing or resizing them.

    A distance ignores size and averages over the image, so it cannot separate a copy from an image with another detail.

    Args:
        first: The fingerprints of M images.
        second: The fingerprints of M images.

    Returns:
        (M,) booleans.
    """
    errors = np.empty(len(first), np.float32)
    for start in range(0, len(first), CHUNK_SIZE):
        chunk = slice(start, start + CHUNK_SIZE)
        luma_difference = blur_gaussian(decode_luma(first[chunk]) - decode_luma(second[chunk]), 0.8)
        chroma_difference = decode_chroma(first[chunk]) - decode_chroma(second[chunk])
        differences = torch.cat([luma_difference.flatten(1), chroma_difference.flatten(1)], dim=1)
        errors[chunk] = differences.abs().amax(dim=1).numpy()
    return errors <= MAX_COPY_ERROR


def compute_static_fractions(fingerprints: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compute how much of each pair of images is equal without registration, as a fixed camera's background is.

    Args:
        fingerprints: uint8 (N, FINGERPRINT_LENGTH).
        first: (M,) indices into `fingerprints`.
        second: (M,) indices into `fingerprints`.

    Returns:
        float32 (M,): among the half of the pixels with the strongest gradients, the fraction with equal gradients.
    """
    fractions = np.empty(len(first), np.float32)
    for start in range(0, len(first), CHUNK_SIZE):
        chunk = slice(start, start + CHUNK_SIZE)
        fixed, moving = (
            torch.complex(*_compute_gradients(decode_luma(fingerprints[indices[chunk]]))).flatten(1)
            for indices in (first, second)
        )
        magnitudes, pixels = torch.maximum(fixed.abs(), moving.abs()).topk(fixed.shape[1] // 2)
        is_equal = (fixed - moving).abs().gather(1, pixels) < MAX_STATIC_ERROR * magnitudes
        fractions[chunk] = is_equal.float().mean(dim=1).numpy()
    return fractions


def normalize_appearance(fingerprints: np.ndarray) -> np.ndarray:
    """Return `fingerprints` in gray, each cropped to a square around its edges, so that size and color are ignored."""
    luma = decode_luma(fingerprints)
    magnitudes = torch.hypot(*_compute_gradients(blur_gaussian(luma, 0.6))).flatten(1)
    weights = (magnitudes - 0.2 * magnitudes.amax(dim=1, keepdim=True)).clamp(min=1e-9)
    weights /= weights.sum(dim=1, keepdim=True)
    positions = _build_motion_fields(LUMA_SIZE)[2].view(LUMA_SIZE, LUMA_SIZE, 2)[1:-1, 1:-1].flatten(0, 1)
    centroids = weights @ positions
    radii = (weights * (positions - centroids[:, None]).square().sum(dim=2)).sum(dim=1).sqrt()
    zooms = (2 * radii).clamp(max=1)[:, None] - 1
    crops = _warp_planes(luma[:, None], torch.cat([centroids, zooms, torch.zeros_like(zooms)], dim=1))
    # The crop of a small object is blurry. Blurring all crops makes it comparable with that of a large one.
    return encode_fingerprints(blur_gaussian(crops, 1.5).expand(-1, 3, -1, -1))


def compute_background_fraction(fingerprints: np.ndarray) -> float:
    """Return the fraction of the pixels of `fingerprints` with a gradient below 10% of their image's maximum."""
    magnitudes = torch.hypot(*_compute_gradients(blur_gaussian(decode_luma(fingerprints), 0.6))).flatten(1)
    return float((magnitudes < 0.1 * magnitudes.amax(dim=1, keepdim=True)).float().mean())


def _measure_batch(
    fixed_luma: Tensor,
    fixed_chroma: Tensor,
    moving_luma: Tensor,
    moving_chroma: Tensor,
    alignment: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Return the (B,) distances. `alignment` is a correlation and its motion, by default that of the best shift."""
    distances = torch.ones(len(fixed_luma))
    fixed_detail, moving_detail = _apply_band_pass(fixed_luma), _apply_band_pass(moving_luma)
    if alignment is None:
        spectra = [_compute_spectra(detail, MAX_SHIFT) for detail in (fixed_detail, moving_detail)]
        correlation, shift = _find_best_shift(spectra[0], spectra[1], MAX_SHIFT)
        alignment = correlation, torch.cat([shift, torch.zeros_like(shift)], dim=1)
    correlation, motion = alignment
    is_candidate = correlation > MIN_CORRELATION
    if not is_candidate.any():
        return distances
    motion = _refine_motion(fixed_detail[is_candidate], moving_detail[is_candidate], motion[is_candidate])
    warped_luma, overlap = _warp_luma(blur_gaussian(moving_luma[is_candidate], 0.6), motion)
    candidate_distances = _compute_gradient_distance(blur_gaussian(fixed_luma[is_candidate], 0.6), warped_luma, overlap)
    chroma_difference = _compute_chroma_difference(fixed_chroma[is_candidate], moving_chroma[is_candidate], motion)
    is_plausible = (motion[:, 2:].norm(dim=1) < MAX_WARP) & (chroma_difference < MAX_CHROMA_DIFFERENCE)
    distances[is_candidate] = candidate_distances.where(is_plausible, 1).nan_to_num(1)
    return distances


def _apply_band_pass(luma: Tensor) -> Tensor:
    """Return a unit-norm difference of Gaussians, which is invariant to exposure and uneven lighting."""
    return normalize_items(blur_gaussian(luma, 0.8) - blur_gaussian(luma, 2.5))


def _compute_spectra(details: Tensor, max_shift: int) -> Tensor:
    """Return the spectra of `details`, padded so that at most 3 pixels wrap around at `max_shift`."""
    fft_size = LUMA_SIZE + max_shift - 3
    return torch.fft.rfft2(details, (fft_size, fft_size))


def _find_best_shift(fixed_spectra: Tensor, moving_spectra: Tensor, max_shift: int) -> tuple[Tensor, Tensor]:
    """Return the peak cross-correlation over integer shifts, and its (x, y) shift in normalized coordinates."""
    correlations = torch.fft.irfft2(fixed_spectra.conj() * moving_spectra)
    offsets = torch.arange(-max_shift, max_shift + 1)
    peak, peak_index = correlations[..., offsets[:, None], offsets].flatten(-2).max(dim=-1)
    pixel_shift = torch.stack([offsets[peak_index % len(offsets)], offsets[peak_index // len(offsets)]], dim=-1)
    return peak, pixel_shift * (2 / LUMA_SIZE)


def _refine_motion(fixed: Tensor, moving: Tensor, motion: Tensor) -> Tensor:
    """Refine the (B, 4) `motion` by the Gauss-Newton steps of Lucas and Kanade."""
    gradient_y, gradient_x = _compute_gradients(fixed)
    fields = _build_motion_fields(LUMA_SIZE).view(4, LUMA_SIZE, LUMA_SIZE, 2)[:, 1:-1, 1:-1]
    jacobian = gradient_x[:, None] * fields[..., 0] + gradient_y[:, None] * fields[..., 1]
    jacobian = jacobian.flatten(2) * (LUMA_SIZE / 2)
    fixed_interior = fixed[:, 1:-1, 1:-1].flatten(1)
    for _ in range(REFINEMENT_STEP_COUNT):
        warped_interior, overlap = (plane[:, 1:-1, 1:-1].flatten(1) for plane in _warp_luma(moving, motion))
        residual = normalize_items(fixed_interior * overlap) - normalize_items(warped_interior * overlap)
        masked_jacobian = jacobian * overlap[:, None]
        hessian = masked_jacobian @ masked_jacobian.mT + 0.01 * torch.eye(4)
        step = torch.linalg.solve(hessian, (masked_jacobian * residual[:, None]).sum(dim=2))
        motion = (motion + step).clamp(-0.7, 0.7)
    return motion


def _build_motion_fields(size: int) -> Tensor:
    """Return the displacement of each pixel per unit of each motion parameter, as (4, size² · 2)."""
    centers = (torch.arange(size) + 0.5) * (2 / size) - 1
    y, x = torch.meshgrid(centers, centers, indexing="ij")
    ones, zeros = torch.ones_like(x), torch.zeros_like(x)
    fields = (ones, zeros), (zeros, ones), (x, y), (-y, x)
    return torch.stack([torch.stack(field, dim=-1).flatten() for field in fields])


def _build_sampling_grid(motion: Tensor, size: int) -> Tensor:
    fields = _build_motion_fields(size)
    # The zoom field equals the identity grid.
    return torch.addmm(fields[2], motion, fields).view(-1, size, size, 2)


def _warp_planes(planes: Tensor, motion: Tensor) -> Tensor:
    """Return (B, C, S, S) `planes` warped by `motion`."""
    grid = _build_sampling_grid(motion, planes.shape[-1])
    return grid_sample(planes, grid, "bilinear", "border", align_corners=False)


def _warp_luma(moving: Tensor, motion: Tensor) -> tuple[Tensor, Tensor]:
    """Return `moving` warped by `motion`, and a float mask of the pixels that were sampled inside it."""
    grid = _build_sampling_grid(motion, LUMA_SIZE)
    overlap = torch.maximum(grid[..., 0].abs(), grid[..., 1].abs()) < 1 - 2 / LUMA_SIZE
    return grid_sample(moving[:, None], grid, "bilinear", "border", align_corners=False)[:, 0], overlap.float()


def _compute_gradients(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the central differences along y and x, without the border pixels."""
    return (images[:, 2:, 1:-1] - images[:, :-2, 1:-1]) / 2, (images[:, 1:-1, 2:] - images[:, 1:-1, :-2]) / 2


def _compute_gradient_distance(fixed: Tensor, warped: Tensor, overlap: Tensor) -> Tensor:
    """Return one minus the correlation of the gradients, in the direction in which that correlation is lowest.

    Any two stripes or horizons correlate perpendicular to their edges. Only the same scene also correlates along them.
    """
    mask = overlap[:, None, 1:-1, 1:-1].flatten(2)

    def extract_detail(images: Tensor) -> Tensor:
        gradients = torch.stack(_compute_gradients(images), dim=1)
        # Subtracting the low frequencies removes shading.
        return normalize_items((gradients - blur_gaussian(gradients, 2.0)).flatten(2) * mask)

    fixed_detail, warped_detail = extract_detail(fixed), extract_detail(warped)
    difference = fixed_detail - warped_detail
    regularizer = 1e-5 * torch.eye(2)
    total = fixed_detail @ fixed_detail.mT + warped_detail @ warped_detail.mT + regularizer
    ratio = torch.linalg.solve(total, difference @ difference.mT + regularizer)
    # The larger eigenvalue of the 2×2 ratio is its value in the worst direction.
    half_trace = (ratio[:, 0, 0] + ratio[:, 1, 1]) / 2
    return half_trace + (half_trace**2 - torch.linalg.det(ratio)).clamp(min=0).sqrt()


def _compute_chroma_difference(fixed: Tensor, moving: Tensor, motion: Tensor) -> Tensor:
    """Return the RMS chroma difference, after compensating for the saturation gain that exposure can cause."""
    warped = _warp_planes(moving, motion).flatten(1)
    fixed = fixed.flatten(1)
    gain = ((fixed.norm(dim=1) + 1) / (warped.norm(dim=1) + 1)).clamp(0.5, 2).sqrt()[:, None]
    return (fixed / gain - warped * gain).square().mean(dim=1).sqrt()
