import io
import random
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import tifffile
import torch
from PIL import Image, ImageCms, ImageFile, PngImagePlugin, UnidentifiedImageError

from toughen import ToughenError, UnreadableImageError, read_image
from toughen.imaging.decode import OutOfMemoryError, open_image

# Register only the encoder, so that the tests use toughen's HEIF decoder.
Image.register_save("HEIF", lambda image, file, _: pillow_heif.from_pillow(image).save(file, **image.encoderinfo))

QUADRANT_COLORS = np.array([[(200, 40, 40), (40, 200, 40)], [(40, 40, 200), (128, 128, 128)]], np.uint8)
IMAGE = Image.fromarray(QUADRANT_COLORS.repeat(24, axis=0).repeat(32, axis=1))
ORIENTATION_TAG = 0x0112


def read_quadrant_colors(source):
    image = read_image(source)
    assert (image.dtype, image.shape) == (torch.uint8, (3, 48, 64))
    return image[:, 12::24, 16::32].permute(1, 2, 0).int().numpy()


@pytest.mark.parametrize(
    ("name", "image_format", "mode"),
    [
        ("a.JPG", "JPEG", "RGB"),
        ("a.jfif", "JPEG", "RGB"),
        ("cmyk.jpg", "JPEG", "CMYK"),
        ("webp.jpg", "WEBP", "RGB"),
        ("palette.png", "PNG", "P"),
        ("a.heic", "HEIF", "RGB"),
        ("a.avif", "AVIF", "RGB"),
        ("a.tiff", "TIFF", "CMYK"),
        ("a.gif", "GIF", "P"),
        ("a.bmp", "BMP", "RGB"),
    ],
)
def test_formats_and_modes_decode_to_rgb(tmp_path, name, image_format, mode):
    IMAGE.convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / name, image_format)
    np.testing.assert_allclose(read_quadrant_colors(tmp_path / name), QUADRANT_COLORS, atol=6)


@pytest.mark.parametrize("image_format", ["MPO", "GIF", "TIFF"])
def test_multi_frame_file_decodes_to_first_frame(tmp_path, image_format):
    IMAGE.save(tmp_path / "a", image_format, save_all=True, append_images=[IMAGE.rotate(180)])
    np.testing.assert_allclose(read_quadrant_colors(tmp_path / "a"), QUADRANT_COLORS, atol=6)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
@pytest.mark.parametrize(
    ("orientation", "transpose"), [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270")]
)
def test_exif_orientation_is_applied_once(tmp_path, image_format, orientation, transpose):
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = orientation
    IMAGE.transpose(Image.Transpose[transpose]).save(tmp_path / "a", image_format, exif=exif.tobytes())
    np.testing.assert_allclose(read_quadrant_colors(tmp_path / "a"), QUADRANT_COLORS, atol=6)


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [
        ("a.pgm", np.uint8, 255),
        ("a.png", np.uint16, 65535),
        ("a.pgm", np.uint16, 65535),
        ("a.tif", np.uint16, 65535),
        ("a.tif", np.float32, 1),
    ],
)
def test_grayscale_of_any_bit_depth_is_scaled_without_clipping(tmp_path, name, dtype, white):
    gray = np.asarray(IMAGE)[..., 0]
    Image.fromarray((gray * (white / 255)).astype(dtype)).save(tmp_path / name)
    np.testing.assert_array_equal(read_quadrant_colors(tmp_path / name), QUADRANT_COLORS[..., :1].repeat(3, axis=2))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_is_composited_on_white(tmp_path, mode):
    image = Image.fromarray(np.array([[(0, 0, 0, 0), (0, 0, 0, 128), (0, 0, 0, 255)]], np.uint8))
    image.convert(mode).save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png")[0, 0].tolist() == [255, 127, 0]


def test_valid_icc_profile_is_applied_and_invalid_profile_is_ignored(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # Red and blue are swapped, but the profile's name is still sRGB.
    swapped = srgb.replace(b"rXYZ", b"@@@@").replace(b"bXYZ", b"rXYZ").replace(b"@@@@", b"bXYZ")
    cases = (swapped, QUADRANT_COLORS[..., ::-1]), (srgb, QUADRANT_COLORS), (b"invalid", QUADRANT_COLORS)
    for profile, expected in cases:
        IMAGE.save(tmp_path / "a.png", icc_profile=profile)
        np.testing.assert_allclose(read_quadrant_colors(tmp_path / "a.png"), expected, atol=2)


@pytest.mark.parametrize("image_format", ["HEIF", "PNG", "AVIF"])
def test_display_p3_primaries_code_is_converted_to_srgb(tmp_path, image_format):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"cICP", bytes([12, 13, 0, 1]))
    nclx = {"color_primaries": 12, "transfer_characteristics": 13, "matrix_coefficients": 6, "full_range_flag": 1}
    path = tmp_path / "a"
    Image.new("RGB", (64, 64), (200, 100, 50)).save(path, image_format, pnginfo=chunks, quality=95, **nclx)
    if image_format == "AVIF":
        path.write_bytes(path.read_bytes().replace(b"nclx\0\1", b"nclx\0\x0c"))
    # The expected color is computed with the matrices of CSS Color 4.
    np.testing.assert_allclose(read_image(path)[:, 32, 32], (215, 93, 31), atol=3)


def make_malformed_exif():
    """Return EXIF with a 90-degree rotation, a resolution of type ASCII, and an out-of-range IFD pointer."""
    entries = [(ORIENTATION_TAG, 3, 1, b"\0\6"), (0x011A, 2, 4, b"300"), (0x8769, 4, 1, b"\x7f\xff\xff\xff")]
    return b"Exif\0\0MM\0*\0\0\0\x08\0\3" + b"".join(struct.pack(">HHI4s", *entry) for entry in entries) + bytes(4)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_orientation_is_read_from_malformed_exif(tmp_path, image_format):
    IMAGE.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a", image_format, exif=make_malformed_exif())
    np.testing.assert_allclose(read_quadrant_colors(tmp_path / "a"), QUADRANT_COLORS, atol=6)
    assert open_image(open_image(tmp_path / "a")).size == IMAGE.size


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "HEIF", "AVIF"])
def test_corrupted_exif_does_not_prevent_decoding(image_format):
    exif = Image.Exif()
    exif.update({0x010F: "A maker", 0x011A: 72.0, 0x011B: 72.0, 0x0128: 2})
    valid_exif = exif.tobytes()[6:]
    file = io.BytesIO()
    IMAGE.save(file, image_format, exif=exif.tobytes())
    assert valid_exif in file.getvalue()
    rng = random.Random(0)
    for _ in range(60):
        corrupted_exif = bytearray(valid_exif)
        for index in rng.sample(range(len(valid_exif)), 3):
            corrupted_exif[index] = rng.choice((0, 1, 2, 5, 255))
        content = file.getvalue().replace(valid_exif, corrupted_exif)
        np.testing.assert_allclose(read_quadrant_colors(content), QUADRANT_COLORS, atol=6)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
@pytest.mark.parametrize(("tag_type", "value"), [("I", 2**31), ("I", 3), ("s", "text")])
def test_tiff_with_invalid_exif_pointer_is_decoded_upright(scale, tag_type, value):
    # tifffile refuses to write the EXIF pointer tag 0x8769, so tag 0x876A is written and then patched.
    tags = [(ORIENTATION_TAG, "H", 1, 6), (0x876A, tag_type, 1, value)]
    file = io.BytesIO()
    tifffile.imwrite(file, np.rot90(np.asarray(IMAGE)) * scale, photometric="rgb", extratags=tags)
    content = file.getvalue().replace(b"\x6a\x87", b"\x69\x87", 1)
    np.testing.assert_array_equal(read_quadrant_colors(content), QUADRANT_COLORS)


@pytest.mark.parametrize("error", [MemoryError(), OSError("out of memory when reading image file")])
def test_out_of_memory_is_not_reported_as_unreadable(tmp_path, monkeypatch, error):
    def raise_error(image):
        raise error

    IMAGE.save(tmp_path / "a.jpg")
    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", raise_error)
    with pytest.raises(OutOfMemoryError, match=r"a\.jpg") as raised:
        read_image(tmp_path / "a.jpg")
    assert isinstance(raised.value, ToughenError)
    assert not isinstance(raised.value, UnreadableImageError)


def test_arrays_bytes_and_file_objects_decode_like_the_path(tmp_path):
    path = tmp_path / "a.png"
    IMAGE.save(path)
    pixels = np.asarray(IMAGE)
    arrays = [pixels, pixels / 255, pixels.astype(int), pixels * np.uint16(257), np.asarray(IMAGE.convert("RGBA"))]
    with path.open("rb") as file:
        for source in [path.read_bytes(), file, file, *arrays]:
            np.testing.assert_array_equal(read_quadrant_colors(source), QUADRANT_COLORS)


def test_uint8_arrays_are_not_rescaled():
    assert read_image(np.array([[0, 7]], np.uint8), levels=(0, 4095)).tolist() == [[[0, 7]]] * 3
    assert read_image(np.array([[(0, 0, 0, 0), (0, 0, 0, 1)]], np.uint8))[0].tolist() == [[255, 254]]


def test_channels_first_array_is_rejected():
    with pytest.raises(ToughenError, match=r"\(3, 48, 64\).*transpose"):
        read_image(np.asarray(IMAGE).transpose(2, 0, 1))


def test_bytes_of_unknown_format_are_rejected():
    with pytest.raises(UnreadableImageError) as raised:
        read_image(b"some text")
    assert isinstance(raised.value.__cause__, UnidentifiedImageError)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "HEIF", "GIF"])
@pytest.mark.parametrize("length_fraction", [0, 0.6])
def test_error_names_empty_or_truncated_file(tmp_path, image_format, length_fraction):
    path = tmp_path / "a.jpg"
    Image.effect_noise((96, 96), 60).convert("RGB").save(path, image_format)
    path.write_bytes(path.read_bytes()[: int(length_fraction * path.stat().st_size)])
    with pytest.raises(UnreadableImageError, match=r"a\.jpg'.*(empty|truncated|not an image)"):
        read_image(path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("image_size", [18_000, 100_000])
def test_file_over_pixel_limit_is_rejected_from_its_header(tmp_path, image_size):
    path = tmp_path / "huge.png"
    IMAGE.save(path)
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", image_size, image_size) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(UnreadableImageError, match="300 megapixels"):
        read_image(path)


@pytest.mark.filterwarnings("error")
def test_200_megapixel_jpeg_is_decoded_at_reduced_size(tmp_path):
    Image.new("L", (16320, 12240), 90).save(tmp_path / "phone.jpg")
    image = open_image(tmp_path / "phone.jpg", min_size=224)
    assert 224 <= image.height < 900
    assert image.getpixel((0, 0)) == (90, 90, 90)


@pytest.mark.parametrize(("tensor", "pattern"), [(torch.rand(8, 8, 3), "permute"), (torch.randn(3, 8, 8), r"0\.\.1")])
def test_tensor_with_invalid_shape_or_range_is_rejected(tensor, pattern):
    with pytest.raises(ToughenError, match=pattern):
        read_image(tensor)


def test_real_edge_case_files_are_decoded(real_data):
    directory = real_data / "odd-files"
    images = {path.name: read_image(path).float() for path in directory.rglob("*.*") if "LICENSE" not in path.name}
    for orientation in (2, 6, 8):
        assert (images[f"Portrait_{orientation}.jpg"] - images["Portrait_1.jpg"]).abs().mean() < 3
    assert (images["tiff_16bit_RGB.tiff"] - images["tiff_16bit_RGB_target.png"]).abs().max() <= 1
    assert (images["pil_sample_cmyk.jpg"] - images["pil_sample_rgb.jpg"]).abs().mean() < 12
    assert 60 < images["basn0g16.png"].mean() < 200
