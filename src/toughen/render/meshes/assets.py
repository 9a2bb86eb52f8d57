"""Lookup and decoding of the material, texture and buffer files that a mesh file references."""

import codecs
import io
import re
import unicodedata
from pathlib import Path

from PIL import Image

from toughen.imaging.decode import open_image
from toughen.render.meshes.submesh import MeshFormatError

TEXTURE_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "DDS", "TGA")


class AssetResolver:
    """Resolves the file references of one mesh. It never reads outside the mesh's directory.

    Args:
        directory: The directory that contains the mesh file.

    Attributes:
        resolved_names: The case-folded names of the files found so far.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._texture_by_path: dict[Path, Image.Image] = {}
        self.resolved_names: set[str] = set()

    def find_file(self, reference: str) -> Path | None:
        """Find a referenced file, ignoring case as Windows does.

        Args:
            reference: A path as the mesh file spells it. It may be an absolute path on the exporting machine, so
                each of its suffixes is tried, and then its file name under `textures/`.

        Returns:
            The file, or None if there is no unique match.
        """
        components = [name for name in re.split(r"[/\\]", reference.strip().strip('"')) if name not in ("", ".")]
        candidates = [components[start:] for start in range(len(components))]
        candidates.append(["textures", *components[-1:]])
        for candidate in candidates:
            matches = [self._directory]
            for component in candidate:
                directories = [path for path in matches if path.is_dir()]
                matches = [path for directory in directories for path in _match_entries(directory, component)]
            if len(matches) == 1 and matches[0].is_file():
                self.resolved_names.add(matches[0].name.casefold())
                return matches[0]
        return None

    def require_file(self, reference: str) -> Path:
        """Return the file that `find_file` finds for `reference`, or raise `MeshFormatError` if there is none."""
        path = self.find_file(reference)
        if path is None:
            raise make_missing_asset_error(reference)
        return path

    def load_texture(self, reference: str) -> Image.Image:
        """Decode a referenced texture, once per file.

        Args:
            reference: A path as the mesh file spells it.

        Returns:
            An RGB or RGBA image, shared between calls.

        Raises:
            MeshFormatError: The file is missing or cannot be decoded.
        """
        path = self.require_file(reference)
        if path not in self._texture_by_path:
            self._texture_by_path[path] = decode_texture(path.read_bytes(), repr(reference))
        return self._texture_by_path[path]


def make_missing_asset_error(reference: str) -> MeshFormatError:
    """Return the error that reports `reference` as a missing file."""
    return MeshFormatError(
        f"references {reference.strip()!r}, which does not exist. "
        "Put the material and texture files in the directory of the mesh."
    )


def decode_text(content: bytes) -> str:
    """Decode a text file as UTF-16 if it has that byte order mark, and as UTF-8 otherwise.

    Args:
        content: The bytes of the file.

    Returns:
        The text. Bytes of other encodings, which matter only in names, are kept as surrogate escapes.
    """
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if is_utf16 else "utf-8-sig", "surrogateescape")


def decode_texture(content: bytes, name: str) -> Image.Image:
    """Decode a texture. Unlike for other images, the EXIF orientation is not applied.

    Args:
        content: The encoded image, in one of `TEXTURE_FORMATS`.
        name: The name of the texture in error messages.

    Returns:
        An RGB or RGBA image.

    Raises:
        MeshFormatError: `content` is corrupt, KTX2, or in an unknown format.
    """
    if content.startswith(b"\xabKTX"):
        raise MeshFormatError(f"has a KTX2 texture, {name}, which is not supported. Export it with PNG or JPEG.")
    try:
        image = Image.open(io.BytesIO(content), formats=TEXTURE_FORMATS)
        if image.mode.startswith("I") or image.mode == "F":
            return open_image(image, levels=(0, 1 if image.mode == "F" else 65535))
        return image.convert("RGBA" if image.has_transparency_data else "RGB")
    except MemoryError:
        raise
    except Exception as error:  # Decoders raise many exception types on corrupt data.
        raise MeshFormatError(
            f"has a texture, {name}, that is damaged or in an unknown format. Export it again."
        ) from error


def _match_entries(directory: Path, name: str) -> list[Path]:
    """Return the entry of `directory` that is called exactly `name`, or else all that match it loosely."""
    path_by_name = {path.name: path for path in directory.iterdir()}
    if name in path_by_name:
        return [path_by_name[name]]
    # A run of bytes that are not valid UTF-8 matches any run of non-ASCII characters.
    decoded_segments = re.split("[\udc80-\udcff]+", _normalize_name(name))
    pattern = r"[^\0-\x7f]+".join(map(re.escape, decoded_segments))
    return [path for entry_name, path in path_by_name.items() if re.fullmatch(pattern, _normalize_name(entry_name))]


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).lower()
