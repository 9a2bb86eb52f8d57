import numpy as np
import pytest
import tifffile
from PIL import Image

from toughen import UnreadableImageError
from toughen.imaging.decode import open_alpha_channel, open_image

# Dark, so that any rescaling would show.
BANDS = np.random.default_rng(0).integers(0, 50, (32, 48, 6), np.uint8)


@pytest.mark.parametrize("compression", ["lerc", "jpeg2000", "jpegxl", "webp", "zstd", "lzma", "png"])
def test_8_bit_tiff_is_decoded_with_any_codec(tmp_path, compression):
    arguments = {"lossless": True} if compression in ("jpegxl", "webp") else None
    tifffile.imwrite(tmp_path / "a.tif", BANDS[..., :3], compression=compression, compressionargs=arguments)
    np.testing.assert_array_equal(open_image(tmp_path / "a.tif", levels=(0, 4095)), BANDS[..., :3])


@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
@pytest.mark.parametrize("band_count", [2, 3, 4, 6])
def test_8_bit_tiff_with_several_gray_bands_shows_the_first_ones(tmp_path, band_count, planarconfig):
    bands = BANDS[..., :band_count] if planarconfig == "contig" else BANDS.transpose(2, 0, 1)[:band_count]
    tifffile.imwrite(tmp_path / "a.tif", bands, photometric="minisblack", planarconfig=planarconfig)
    np.testing.assert_array_equal(open_image(tmp_path / "a.tif"), BANDS[..., [0, 1, 2] if band_count > 2 else [0] * 3])


def test_palette_and_alpha_of_a_lerc_tiff_are_applied(tmp_path):
    palette = np.random.default_rng(1).integers(0, 256, (3, 256), np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", BANDS[..., 0], colormap=palette * 257, compression="lerc")
    np.testing.assert_array_equal(open_image(tmp_path / "a.tif"), palette.T[BANDS[..., 0]])
    tifffile.imwrite(tmp_path / "b.tif", BANDS[..., :4], extrasamples=["unassalpha"], compression="lerc")
    np.testing.assert_array_equal(open_alpha_channel(tmp_path / "b.tif"), BANDS[..., 3])


@pytest.mark.parametrize(("name", "pattern"), [("a.PSD", "Photoshop.*PNG"), ("a.nii.gz", "NIfTI"), ("a.cr3", "RAW")])
def test_error_names_the_unsupported_format(tmp_path, name, pattern):
    (tmp_path / name).write_bytes(b"unsupported content")
    with pytest.raises(UnreadableImageError, match=pattern):
        open_image(tmp_path / name)


def test_thumbnail_of_a_raw_file_is_not_taken_for_the_image(tmp_path):
    Image.new("RGB", (16, 12)).save(tmp_path / "a.nef", "TIFF")
    with pytest.raises(UnreadableImageError, match=r"RAW.*JPEG"):
        open_image(tmp_path / "a.nef")
