"""`toughen export`."""

from pathlib import Path

from toughen.core.atomic_files import PathLike, write_atomically
from toughen.core.errors import ToughenError
from toughen.core.progress import logger
from toughen.inference.model_archive import ARCHIVE_SUFFIX, MAX_UNPACKED_BYTES
from toughen.models.onnx_export import describe_omissions, export_archive, export_onnx
from toughen.models.serialization import load


def export(run: PathLike, out: PathLike, *, portable: bool = False) -> Path:
    """Write a run as one file: a .zip for `toughen.Predictor`, `predict` and `serve`, or else an ONNX model.

    A .zip holds all that prediction needs, and no thumbnail or path.

    An ONNX model's input is `images`, uint8 RGB (B, 3, H, W) of any size. The outputs are `logits`, `label`,
    `confidence`, `unknown` and `score`. The metadata holds `classes`, `threshold`, `size`, `crop` and, if the run has
    them, `levels`, `framing` and `faceless_classes`, each as JSON. Any step of the prediction that the graph lacks is
    logged as a warning. Weights of over 2 GB go into a second file, whose name ends in ".data".

    Args:
        run: The `out` directory of `toughen.train`.
        out: The file to write.
        portable: Whether the ONNX model has only float32 weights, standard operators and a fixed input: float32 RGB
            (1, 3, size, size) in 0..1. The metadata then also has `preprocessing`.

    Returns:
        The path of the file.

    Raises:
        ToughenError: If `run` cannot be loaded, its network cannot be exported, `out` exists with other content, or
            `portable` is set for a .zip.
    """
    output_path = Path(out)
    is_archive = output_path.suffix.lower() == ARCHIVE_SUFFIX
    if is_archive and portable:
        raise ToughenError("--portable writes an ONNX model. Give --out a name that ends in .onnx.")
    classifier = load(run)
    if is_archive:
        content = export_archive(classifier).to_bytes()
        if len(content) > MAX_UNPACKED_BYTES:
            raise ToughenError(
                f"The model has {len(content):,} bytes, and a .zip holds {MAX_UNPACKED_BYTES:,}. Export a .onnx file."
            )
        content_by_name = {output_path.name: content}
    else:
        content_by_name = export_onnx(classifier, output_path.name, portable)
    content_by_path = {output_path.parent / name: content for name, content in content_by_name.items()}
    for path, content in content_by_path.items():
        if path.exists() and (not path.is_file() or path.read_bytes() != content):
            raise ToughenError(f"{path} already exists. Choose another --out, or delete it.")
    output_path.parent.mkdir(parents=True, exist_ok=True)
    for path, content in content_by_path.items():
        write_atomically(path, content)
        logger.info(f"Wrote {path} ({len(content) / 10**6:,.1f} MB).")
    if not is_archive:
        for omission in describe_omissions(classifier):
            logger.warning(omission)
    return output_path
