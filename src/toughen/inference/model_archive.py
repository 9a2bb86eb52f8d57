"""The MODEL.zip format: an ONNX graph and the data around it. Reading one runs no stored code and writes no file."""

import io
import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from toughen.core.atomic_files import encode_json
from toughen.core.errors import ToughenError
from toughen.preprocessing import ArrayPreprocessing

ARCHIVE_SUFFIX = ".zip"
ARCHIVE_FORMAT_VERSION = 1
MAX_UNPACKED_BYTES = 8 * 10**9
# Weights barely compress, so a higher ratio indicates a decompression bomb. Small archives are exempt.
MAX_COMPRESSION_RATIO, MAX_EXEMPT_BYTES = 20, 10**7

MANIFEST_MEMBER, GRAPH_MEMBER, WEIGHTS_MEMBER = "model.json", "model.onnx", "model.onnx.data"
_ATTACHMENT_PREFIX = "attachments/"
_FORMAT_NAME = "toughen-model"
_EXPORT_HINT = "Create it with `toughen export RUN --out MODEL.zip`"


@dataclass(frozen=True)
class ModelArchive:
    """The content of a MODEL.zip.

    Attributes:
        classes: The class names in the order of the logits.
        preprocessing: Converts an image to the graph's input.
        threshold: The score above which an image is unknown, or None if no image is.
        temperature: The divisor that the graph has applied to its logits.
        graph: A serialized ONNX model from `pixels`, uint8 (B, size, size, 3), to `logits` and `score`.
        weights: The external data of `graph`, which refers to it as `WEIGHTS_MEMBER`.
        attachments: The files of the steps outside the graph, such as the face models, by file name.
        min_confidence: The threshold on boxes, or None if there is no detector among `attachments`.
    """

    classes: list[str]
    preprocessing: ArrayPreprocessing
    threshold: float | None
    temperature: float
    graph: bytes = field(repr=False)
    weights: bytes = field(repr=False)
    attachments: dict[str, bytes] = field(default_factory=dict, repr=False)
    min_confidence: float | None = None

    def to_bytes(self) -> bytes:
        """Return the zip file. It is uncompressed, which opens faster, and equal archives give equal bytes."""
        manifest = {
            "format": _FORMAT_NAME,
            "format_version": ARCHIVE_FORMAT_VERSION,
            "classes": self.classes,
            "preprocessing": asdict(self.preprocessing),
            "threshold": self.threshold,
            "temperature": self.temperature,
            "attachments": list(self.attachments),
            "min_confidence": self.min_confidence,
        }
        members = {MANIFEST_MEMBER: encode_json(manifest), GRAPH_MEMBER: self.graph, WEIGHTS_MEMBER: self.weights}
        members |= {_ATTACHMENT_PREFIX + name: content for name, content in self.attachments.items()}
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as zip_file:
            for name, content in members.items():
                # The default date of a `ZipInfo` is a constant.
                zip_file.writestr(zipfile.ZipInfo(name), content)
        return buffer.getvalue()

    @classmethod
    def from_file(cls, path: Path) -> ModelArchive:
        """Read an archive into memory, and verify its checksums.

        Args:
            path: A file that `toughen export` wrote.

        Returns:
            Its content.

        Raises:
            ToughenError: If the file is no such archive, is damaged, has a newer format or exceeds the size limits.
            OSError: If the file cannot be opened.
        """
        with path.open("rb") as file, report_archive_damage(path), zipfile.ZipFile(file) as zip_file:
            _require_size_limits(zip_file, path)
            if MANIFEST_MEMBER not in zip_file.namelist():
                raise ToughenError(f"{path} is not a toughen model: it has no {MANIFEST_MEMBER}. {_EXPORT_HINT}.")
            manifest = json.loads(_read_member(zip_file, MANIFEST_MEMBER))
            if manifest.get("format") != _FORMAT_NAME:
                raise ToughenError(f"{path} is not a toughen model. {_EXPORT_HINT}.")
            if manifest["format_version"] > ARCHIVE_FORMAT_VERSION:
                raise ToughenError(
                    f"{path} has format version {manifest['format_version']}, and this toughen reads up to version "
                    f"{ARCHIVE_FORMAT_VERSION}. Upgrade toughen."
                )
            classes = manifest["classes"]
            if not isinstance(classes, list) or not all(isinstance(name, str) for name in classes):
                raise TypeError("classes is not a list of strings")
            try:
                preprocessing = ArrayPreprocessing(**manifest["preprocessing"])
            except ToughenError as error:
                raise ValueError(str(error)) from error
            return cls(
                classes=classes,
                preprocessing=preprocessing,
                threshold=None if manifest["threshold"] is None else float(manifest["threshold"]),
                temperature=float(manifest["temperature"]),
                graph=_read_member(zip_file, GRAPH_MEMBER),
                weights=_read_member(zip_file, WEIGHTS_MEMBER),
                attachments={
                    name: _read_member(zip_file, _ATTACHMENT_PREFIX + name) for name in manifest["attachments"]
                },
                min_confidence=manifest.get("min_confidence"),
            )


@contextmanager
def report_archive_damage(path: Path, *error_types: type[Exception]) -> Iterator[None]:
    """Convert the errors of parsing malformed content, and any of `error_types`, to a `ToughenError` about `path`."""
    parse_errors = ValueError, LookupError, TypeError, AttributeError, RuntimeError, OverflowError, EOFError, OSError
    damage_errors: tuple[type[Exception], ...] = (zipfile.BadZipFile, zlib.error, *parse_errors, *error_types)
    try:
        yield
    except ToughenError:
        raise
    except damage_errors as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ToughenError(
            f"{path} is damaged or is not a toughen model ({cause}). Copy it again, or run "
            "`toughen export RUN --out MODEL.zip`."
        ) from error


def _require_size_limits(zip_file: zipfile.ZipFile, path: Path) -> None:
    unpacked_bytes = sum(member.file_size for member in zip_file.infolist())
    max_bytes = min(MAX_UNPACKED_BYTES, max(MAX_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * path.stat().st_size))
    if unpacked_bytes > max_bytes:
        raise ToughenError(
            f"{path} unpacks to {unpacked_bytes:,} bytes. The limit is {MAX_COMPRESSION_RATIO} times the size of the "
            f"file, and at most {MAX_UNPACKED_BYTES // 10**9} GB. {_EXPORT_HINT}, from a smaller model if necessary."
        )


def _read_member(zip_file: zipfile.ZipFile, name: str) -> bytes:
    """Return the member `name`, without decompressing more than the size that `_require_size_limits` has counted."""
    member = zip_file.getinfo(name)
    # zipfile bounds the output of a single read only for these two methods.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{name} has an unsupported compression method")
    with zip_file.open(member) as file:
        content = file.read(member.file_size)
    if len(content) != member.file_size:
        raise EOFError(f"{name} is truncated")
    return content
