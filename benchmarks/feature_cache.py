"""A disk cache of frozen features, so that every method of a benchmark reads the same ones and a rerun is quick."""

import hashlib
import io
from contextlib import AbstractContextManager
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from toughen.core.atomic_files import write_atomically
from toughen.models.backbones.transformer import TransformerBackbone


def cache_features(directory: Path) -> AbstractContextManager:
    """Return a context manager within which SigLIP 2 and DINOv2 embed each distinct image once, into `directory`."""
    directory.mkdir(exist_ok=True)
    extract_features = TransformerBackbone.extract_features

    def get_features(backbone: TransformerBackbone, image: torch.Tensor) -> torch.Tensor:
        pixels = (255 * image).round().byte().cpu().contiguous().numpy()
        key = pixels.tobytes() + f"{backbone.architecture.name}{backbone.architecture.input_size}".encode()
        path = directory / f"{hashlib.sha1(key).hexdigest()}.npy"
        if not path.exists():
            buffer = io.BytesIO()
            np.save(buffer, extract_features(backbone, image[None]).cpu().numpy())
            write_atomically(path, buffer.getvalue())
        return torch.from_numpy(np.load(path)).to(image.device)

    return mock.patch.object(
        TransformerBackbone, "extract_features", lambda self, images: torch.cat([get_features(self, x) for x in images])
    )
