from functools import partial

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from toughen import UnreadableImageError
from toughen.imaging import high_bit_depth
from toughen.imaging.decode import open_image
from toughen.imaging.high_bit_depth import estimate_intensity_levels

GRAY = np.tile(np.linspace(0, 1, 48), (32, 1))
COLOR = np.dstack([GRAY, GRAY[:, ::-1], GRAY**2])


def assert_decodes_to(path, expected, levels=None, tolerance=1):
    """Compare the decoded file with `expected`, in 0..1, to within `tolerance` 8-bit levels."""
    pixels = np.asarray(open_image(path, levels=levels)).astype(int)
    np.testing.assert_allclose(pixels, np.broadcast_to(255 * np.atleast_3d(expected), (32, 48, 3)), atol=tolerance)


def write_tiff(path, array, **options):
    tifffile.imwrite(path, array, photometric="rgb" if array.ndim == 3 else "minisblack", **options)


def write_netpbm(path, array):
    path.write_bytes(b"P%d\n# a camera\n48 32\n65535\n" % (array.ndim + 3) + array.astype(">u2").tobytes())


WRITER_BY_FILE_NAME = {
    "a.tif": write_tiff,
    "lzw.TIFF": partial(write_tiff, compression="lzw", predictor=True, byteorder=">"),
    "big.tif": partial(write_tiff, bigtiff=True, tile=(16, 16), compression="zlib"),
    "a.png": lambda path, array: path.write_bytes(imagecodecs.png_encode(array)),
    "a.jp2": lambda path, array: path.write_bytes(imagecodecs.jpeg2k_encode(array, codecformat="jp2")),
    "a.pnm": write_netpbm,
}


@pytest.mark.parametrize("name", WRITER_BY_FILE_NAME)
@pytest.mark.parametrize("values", [GRAY, COLOR], ids=["gray", "color"])
@pytest.mark.parametrize("white", [400, 4095, 65535])
def test_contrast_is_preserved_at_any_sensor_bit_depth(tmp_path, name, values, white):
    path = tmp_path / name
    WRITER_BY_FILE_NAME[name](path, (values * white).round().astype(np.uint16))
    assert estimate_intensity_levels([str(path)]) == (0, white)
    assert_decodes_to(path, values)
    assert_decodes_to(path, values / 2, levels=(0, 2 * white))


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        *(("f4", 0, white) for white in (0.003, 0.99, 1, 1.01, 9, 253, 257, 3000, 1e9)),
        *(("f2", 0, 1), ("f8", -1, 1), ("i2", -1024, 600), ("i4", -90, -20), ("i1", -100, 100)),
        *(("u4", 0, 4e9), ("u2", 29300, 29800), ("f4", 20.5, 21.5)),
    ],
)
@pytest.mark.parametrize("values", [GRAY, COLOR], ids=["gray", "color"])
def test_any_dtype_and_range_decodes_to_the_same_pixels(tmp_path, dtype, black, white, values):
    write_tiff(tmp_path / "a.tif", (black + values * (white - black)).astype(dtype))
    assert_decodes_to(tmp_path / "a.tif", values, tolerance=4)


@pytest.mark.parametrize(
    ("outlier", "expected_level"), [(np.inf, 255), (np.nan, 0), (-3.4e38, 0), (-9999, 0), (65535, 255)]
)
def test_outlier_pixel_does_not_affect_levels(tmp_path, outlier, expected_level):
    stored, expected = (GRAY * 900).astype("f4"), GRAY.copy()
    stored[5, 5], expected[5, 5] = outlier, expected_level / 255
    tifffile.imwrite(tmp_path / "a.tif", stored)
    assert_decodes_to(tmp_path / "a.tif", expected)


@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 65535), (">u2", 65535), ("f4", 1)])
def test_white_is_zero_tiff_is_inverted(tmp_path, dtype, white):
    tifffile.imwrite(tmp_path / "a.tif", (white * (1 - GRAY)).astype(dtype), photometric="miniswhite")
    assert_decodes_to(tmp_path / "a.tif", GRAY)


def test_planar_layout_orientation_and_alpha_are_applied(tmp_path):
    stored = (COLOR * 65535).astype("u2")
    tifffile.imwrite(tmp_path / "planar.tif", stored.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    write_tiff(tmp_path / "rotated.tif", np.rot90(stored), extratags=[(274, "H", 1, 6)])
    assert_decodes_to(tmp_path / "planar.tif", COLOR)
    assert_decodes_to(tmp_path / "rotated.tif", COLOR)
    semitransparent = np.dstack([stored, np.full(GRAY.shape, 32768, "u2")])
    write_tiff(tmp_path / "alpha.tif", semitransparent, extrasamples=["unassalpha"])
    (tmp_path / "alpha.png").write_bytes(imagecodecs.png_encode(semitransparent))
    for name in ("alpha.tif", "alpha.png"):
        assert_decodes_to(tmp_path / name, (1 + COLOR) / 2, tolerance=2)


def test_dataset_levels_preserve_relative_brightness_and_ignore_outlier_files(tmp_path):
    paths = [str(tmp_path / f"{index}.tif") for index in range(21)]
    for path, white in zip(paths, [300, 1200] * 10 + [65535], strict=True):
        tifffile.imwrite(path, (GRAY * white).astype("u2"))
    Image.new("L", (48, 32), 51).save(tmp_path / "8-bit.png")
    (tmp_path / "damaged.tif").write_bytes(b"II*\0 and no more")
    other_paths = [str(tmp_path / name) for name in ("8-bit.png", "damaged.tif", "missing.png")]
    levels = estimate_intensity_levels(paths + other_paths)
    assert levels == (0, 1200)
    assert_decodes_to(paths[0], GRAY / 4, levels)
    assert_decodes_to(tmp_path / "8-bit.png", 0.2, levels)


def test_8_bit_files_have_no_levels(tmp_path):
    for name in ("a.png", "a.tif", "a.pgm", "a.jp2", "a.jpg"):
        Image.new("L", (8, 8), 9).save(tmp_path / name)
    assert estimate_intensity_levels([str(path) for path in tmp_path.iterdir()]) is None


def test_header_reads_are_limited_to_a_sample(monkeypatch):
    opened_paths = []
    monkeypatch.setattr(high_bit_depth, "_is_high_bit_depth_file", opened_paths.append)
    paths = [f"{index}.{extension}" for index in range(250_000) for extension in ("jpg", "png")]
    assert estimate_intensity_levels(paths) is None
    assert len(opened_paths) == high_bit_depth.MAX_SAMPLED_HEADERS


def test_file_on_a_different_scale_keeps_its_contrast(tmp_path):
    tifffile.imwrite(tmp_path / "counts.tif", (GRAY * 4000).astype("u2"))
    tifffile.imwrite(tmp_path / "fractions.tif", GRAY.astype("f4"))
    assert estimate_intensity_levels([str(path) for path in tmp_path.iterdir()]) == (0, 4000)
    tifffile.imwrite(tmp_path / "float-counts.tif", (GRAY * 4000).astype("f4"))
    for path in tmp_path.iterdir():
        for levels in ((0, 4000), (0, 1)):
            assert np.asarray(open_image(path, levels=levels))[..., 0] == pytest.approx(255 * GRAY, abs=1)
    tifffile.imwrite(tmp_path / "dark.tif", GRAY.round().astype("u2"))
    assert np.asarray(open_image(tmp_path / "dark.tif", levels=(0, 4000))).max() == 0


@pytest.mark.parametrize("name", WRITER_BY_FILE_NAME)
def test_error_names_truncated_file(tmp_path, name):
    path = tmp_path / name
    WRITER_BY_FILE_NAME[name](path, np.random.default_rng(0).integers(0, 4096, (32, 48, 3), "u2"))
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(UnreadableImageError, match=f"{name}'.*truncated"):
        open_image(path)
