"""Rasterization of SVG files with resvg, and of the first page of PDF files with PDFium."""

import io
import re
import threading
from typing import IO
from xml.etree import ElementTree

from PIL import Image, UnidentifiedImageError

# The longer side of the raster, in pixels. It is constant, so that box coordinates do not depend on the model.
RASTER_SIZE = 1024
MAX_SVG_BYTES = 2**26
# The CSS resolution, which converts lengths such as "20mm".
SVG_DPI = 96

# resvg opens every `href` of an image as a file, unless it is a valid data URL or a filter's reference to an element.
_EMBEDDED_REFERENCE_PATTERN = re.compile(r"\s*(data:[^,#]*,|#[\w.-]+\Z|\Z)")
# PDFium is not thread-safe, even across documents.
_PDFIUM_LOCK = threading.Lock()


def is_vector_image(header: bytes) -> bool:
    """Return whether a file that starts with `header` is a PDF, or is XML and so may be an SVG."""
    return bool(re.match(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]{0,200}(<\0?[?!a-z]|%PDF-)", header))


def rasterize_vector_image(file: IO[bytes], header: bytes) -> Image.Image:
    """Rasterize an SVG or PDF file, without opening any file or URL that it references.

    Args:
        file: A seekable file for which `is_vector_image` is true.
        header: Its first bytes.

    Returns:
        An image whose longer side is `RASTER_SIZE`: RGBA for an SVG, and RGB on a white page for a PDF.

    Raises:
        UnidentifiedImageError: If the file is blank, too large, other XML, or an SVG that links to an image.
        Exception: Whichever type the parser raises for a damaged file.
    """
    file.seek(0)
    return _rasterize_pdf(file) if b"%PDF-" in header[:256] else _rasterize_svg(file)


def _rasterize_svg(file: IO[bytes]) -> Image.Image:
    import resvg_py

    content = file.read(MAX_SVG_BYTES + 1)
    if len(content) > MAX_SVG_BYTES:
        raise UnidentifiedImageError(f"it exceeds the limit of {MAX_SVG_BYTES // 2**20} MiB for an SVG")
    if b"svg" not in content.replace(b"\0", b"") or re.match(rb"\s*<(!doctype )?html", content, re.IGNORECASE):
        raise UnidentifiedImageError("it is not an image, but HTML or XML")
    root = ElementTree.fromstring(content.lstrip())
    has_text = False
    for element in root.iter():
        tag = _get_local_name(element.tag)
        has_text |= tag == "text"
        for name, value in element.attrib.items():
            is_image_reference = tag in ("image", "feImage") and _get_local_name(name) == "href"
            if is_image_reference and not _EMBEDDED_REFERENCE_PATTERN.match(value):
                raise UnidentifiedImageError(
                    f"it is an SVG that links to the image {value[:80]!r} and does not embed it"
                )
    # resvg receives the tree that was checked, without the DTD.
    encoded = resvg_py.svg_to_bytes(
        svg_string=ElementTree.tostring(root, encoding="unicode"),
        width=RASTER_SIZE,
        height=RASTER_SIZE,
        dpi=SVG_DPI,
        skip_system_fonts=not has_text,
    )
    image = Image.open(io.BytesIO(encoded), formats=["PNG"]).convert("RGBA")
    if image.getbbox() is None:
        raise UnidentifiedImageError("it is an SVG that draws nothing, or only text in a font that is not installed")
    return image


def _rasterize_pdf(file: IO[bytes]) -> Image.Image:
    import pypdfium2

    with _PDFIUM_LOCK, pypdfium2.PdfDocument(file) as document:
        page = document[0]
        # pypdfium2 rounds the scaled size up.
        bitmap = page.render(scale=(RASTER_SIZE - 0.01) / max(page.get_size()))
        image = bitmap.to_pil().convert("RGB")
        bitmap.close()
    if image.convert("L").getextrema() == (255, 255):
        raise UnidentifiedImageError("it is a PDF whose first page is blank")
    return image


def _get_local_name(qualified_name: str) -> str:
    return qualified_name.rpartition("}")[2]
