import base64
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from toughen import Cutout, UnreadableImageError
from toughen.imaging.decode import encode_png, open_alpha_channel, open_image

NAMESPACES = 'xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink"'
DISC = '<circle cx="50" cy="25" r="20" fill="teal"/>'
RED_PNG = encode_png(Image.new("RGB", (4, 4), "red"))


def make_svg(body, attributes=f'{NAMESPACES} viewBox="0 0 100 50"'):
    return f"<svg {attributes}>{body}</svg>"


def make_data_url(content, media_type):
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def encode_pdf(*colors):
    buffer = io.BytesIO()
    first, *others = (Image.new("RGB", (60, 30), color) for color in colors)
    first.save(buffer, "PDF", save_all=True, append_images=others)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        make_svg(DISC).encode(),
        make_svg(DISC, 'viewBox="0 0 100 50"').encode(),
        make_svg(DISC, f'{NAMESPACES} width="20mm" height="10mm" viewBox="0 0 100 50"').encode("utf-8-sig"),
        make_svg(DISC).encode("utf-16"),
        make_svg(f'<defs><g id="a">{DISC}</g></defs><a href="page.html"><use xlink:href="#a"/></a>').encode(),
        make_svg('<style>circle {fill: teal}</style><circle cx="50" cy="25" r="20"/>').encode(),
        b'\n<?xml version="1.0"?><!DOCTYPE svg [<!ENTITY c "teal">]>' + make_svg(DISC.replace("teal", "&c;")).encode(),
    ],
    ids=["plain", "no namespace", "millimeters", "utf-16", "use and link", "css", "entity"],
)
def test_svg_is_rasterized_with_its_transparency(content):
    image = open_image(content)
    assert image.size == (1024, 512)
    assert (image.getpixel((512, 256)), image.getpixel((5, 5))) == ((0, 128, 128), (255, 255, 255))
    # resvg rounds a size in millimeters to whole pixels before it scales, which shrinks the drawing by 0.5%.
    assert np.mean(open_alpha_channel(content)) / 255 == pytest.approx(np.pi * 20**2 / 5000, rel=0.02)


def test_white_svg_logo_is_cut_out_by_its_alpha(tmp_path):
    (tmp_path / "a.svg").write_text(make_svg(DISC.replace("teal", "white")))
    alpha = np.asarray(Cutout.from_picture(tmp_path / "a.svg").image)[..., 3]
    assert alpha.shape[0] == pytest.approx(alpha.shape[1], rel=0.03)
    assert alpha.mean() / 255 == pytest.approx(np.pi / 4, abs=0.06)


@pytest.mark.parametrize(
    "template",
    [
        '<image width="100" height="50" href="{path}"/>',
        '<image width="100" height="50" xlink:href="red.png"/>',
        '<image width="100" height="50" href="file://{path}"/>',
        '<filter id="f"><feImage href="{path}"/></filter><rect width="9" height="9" filter="url(#f)"/>',
    ],
)
def test_svg_that_links_to_an_image_is_refused(tmp_path, monkeypatch, template):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "red.png").write_bytes(RED_PNG)
    with pytest.raises(UnreadableImageError, match="embed"):
        open_image(make_svg(DISC + template.format(path=tmp_path / "red.png")).encode())


def test_embedded_image_is_drawn_but_cannot_link_to_a_file(tmp_path):
    def get_center_color(href):
        return open_image(make_svg(DISC + element.format(href)).encode()).getpixel((512, 256))

    element = '<image width="100" height="50" href="{}"/>'
    (tmp_path / "red.png").write_bytes(RED_PNG)
    assert get_center_color(make_data_url(RED_PNG, "image/png")) == (255, 0, 0)
    nested_svg = make_svg(element.format(tmp_path / "red.png")).encode()
    assert get_center_color(make_data_url(nested_svg, "image/svg+xml")) == (0, 128, 128)


def test_external_entity_is_not_loaded(tmp_path):
    (tmp_path / "disc.xml").write_text(DISC)
    doctype = f'<!DOCTYPE svg [<!ENTITY disc SYSTEM "{tmp_path / "disc.xml"}">]>'
    with pytest.raises(UnreadableImageError):
        open_image((doctype + make_svg("&disc;")).encode())


def test_first_pdf_page_is_rasterized_in_any_thread():
    with ThreadPoolExecutor(4) as pool:
        images = list(pool.map(open_image, [encode_pdf((200, 30, 30), "blue")] * 8))
    for image in images:
        assert image.size == (1024, 512)
        assert image.getpixel((512, 256)) == pytest.approx((200, 30, 30), abs=3)


@pytest.mark.parametrize(
    "content",
    [make_svg("").encode(), make_svg(DISC).encode()[:-4], b"<html><svg/></html>", encode_pdf("white"), b"%PDF-1.4\n"],
    ids=["blank svg", "truncated svg", "html", "blank pdf", "truncated pdf"],
)
def test_blank_or_damaged_file_is_unreadable(content):
    with pytest.raises(UnreadableImageError):
        open_image(content)
